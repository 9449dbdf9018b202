# Concurrent training runs: the study's `runs_per_gpu` on each GPU, or one per CPU core without a GPU.
cores: all

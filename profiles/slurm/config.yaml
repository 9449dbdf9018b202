executor: synthtrial-slurm

# Uncomment the settings that your cluster needs, and check them with `synthtrial doctor --profile slurm`.
# synthtrial-slurm-account: "my_project"
# synthtrial-slurm-partition: "cpu"              # for reading and auditing, and for `device: cpu`
# synthtrial-slurm-gpu-partition: "gpu"          # for training and predicting
# synthtrial-slurm-gpu-type: "a100"
# synthtrial-slurm-gpu-constraint: "vram40"
# synthtrial-slurm-cpu-constraint: "avx512"
# synthtrial-slurm-qos: "normal"
# synthtrial-slurm-sbatch-options: "--reservation=course"

jobs: 100
local-cores: 2
retries: 2
latency-wait: 60

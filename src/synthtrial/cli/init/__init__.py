"""The `init` command, which writes a study file or a Slurm profile."""

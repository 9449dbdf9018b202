"""Slurm without Snakemake: site settings, partition limits, the `sbatch` command, the job monitor and the profile."""

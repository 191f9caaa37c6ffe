"""Gets a plan's cells to workers: in this process, in others on this machine, on Slurm, or under a W&B agent."""

"""Running under engines that place, start and restart processes: torchrun, SLURM and Ray."""

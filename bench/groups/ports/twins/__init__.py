"""The ports' kernels in Triton. Their lines are counted, so each file has nothing else."""

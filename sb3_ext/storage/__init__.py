"""Files and saved state: atomic writes, checkpoints, the kernels' cache, and readers that run nothing they read."""

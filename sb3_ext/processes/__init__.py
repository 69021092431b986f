"""Every process that sb3-ext starts, and the ranks that `torchrun` starts for it."""

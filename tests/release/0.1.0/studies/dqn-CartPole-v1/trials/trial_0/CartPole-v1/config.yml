n_timesteps: 64
engine: torch
buffer_size: 64
batch_size: 8
learning_starts: 16
policy_kwargs:
  net_arch:
  - 4

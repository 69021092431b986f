n_timesteps: 64
engine: torch
buffer_size: 64
batch_size: 8
learning_starts: 16
policy_kwargs:
  net_arch:
  - 4
learning_rate: 0.2738851298075391
double: false
n_steps: 1

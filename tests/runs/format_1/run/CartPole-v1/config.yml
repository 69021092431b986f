n_timesteps: 200
engine: torch
normalize: true
buffer_size: 150
batch_size: 8
learning_starts: 32
train_freq: 8
learning_rate: lin_1e-2
exploration_fraction: 0.8
n_steps: 3
double: true
replay: prioritized
target_update:
  type: polyak
  tau: 0.1
policy_kwargs:
  net_arch:
  - 8

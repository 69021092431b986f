env_kwargs:
  max_episode_steps: 25
target_update:
  type: averaged
  k: 3
  every: 5
policy_delay: 2
buffer_size: 150
batch_size: 8
learning_starts: 24
train_freq: 8
gradient_steps: 1
learning_rate: 0.01
policy_kwargs:
  net_arch:
  - 8
n_timesteps: 192

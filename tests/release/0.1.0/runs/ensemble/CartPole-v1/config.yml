engine: fused
n_envs: 2
n_heads: 3
n_steps: 2
replay: prioritized
target_update:
  type: t_soft
  tau: 0.2
  every: 2
evaluation_tau: 0.1
buffer_size: 100
batch_size: 8
learning_starts: 32
train_freq: 4
learning_rate:
  type: cosine
  start: 0.01
  end: 0.001
  clock: gradient_steps
  duration: 30
policy_kwargs:
  net_arch:
  - 8
n_timesteps: 192

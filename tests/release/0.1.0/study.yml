CartPole-v1:
  n_timesteps: 64
  engine: torch
  buffer_size: 64
  batch_size: 8
  learning_starts: 16
  policy_kwargs: {net_arch: [4]}
  search:
    learning_rate: {low: 0.01, high: 0.3, log: true}
    double: [true, false]
    n_steps: {low: 1, high: 3}

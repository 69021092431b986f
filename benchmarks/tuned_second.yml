# A second search where the first missed its target. Each starts from what the first search and trial runs found best.
.start: &start
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 4
  learning_starts: 1000
  train_freq: 1
  double: true
  dueling: true
  policy_kwargs: {net_arch: [128, 128]}

Acrobot-v1:
  <<: *start
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: {type: linear, start: 3e-3}
  batch_size: 64
  buffer_size: 30_000
  gamma: 0.99
  gradient_steps: 4
  n_steps: 1
  double: false
  dueling: false
  target_update: {type: polyak, tau: 0.02}
  exploration: thompson
  n_heads: 5
  prior_scale: 15
  search:
    learning_rate.start: {low: 1.5e-3, high: 5e-3, log: true}
    buffer_size: [30_000, 100_000]
    n_steps: [1, 2]
    dueling: [false, true]
    target_update.tau: {low: 0.008, high: 0.05, log: true}
    prior_scale: {low: 8.0, high: 40.0, log: true}

LunarLander-v3:
  <<: *start
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: {type: linear, start: 1e-3}
  batch_size: 64
  buffer_size: 30_000
  gamma: 0.995
  gradient_steps: 4
  n_steps: 8
  loss: huber
  target_update: {type: polyak, tau: 0.01}
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  search:
    learning_rate.start: {low: 6e-4, high: 3e-3, log: true}
    buffer_size: [15_000, 30_000, 60_000]
    gamma: [0.993, 0.995, 0.997]
    n_steps: [3, 5, 8]
    loss: [huber, mse]
    double: [false, true]
    target_update.tau: {low: 0.003, high: 0.03, log: true}
    exploration_fraction: {low: 0.1, high: 0.5}
    exploration_final_eps: {low: 0.0, high: 0.12}

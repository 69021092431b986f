# LunarLander's winners without `double`, on small buffers, sometimes collapse after they have learned to land.
# One seed a trial seldom shows that, so this space leaves both out.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 4
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: {type: linear, start: 8e-4}
  batch_size: 64
  buffer_size: 30_000
  learning_starts: 1000
  gamma: 0.995
  train_freq: 1
  gradient_steps: 4
  n_steps: 16
  double: true
  dueling: true
  loss: mse
  target_update: {type: polyak, tau: 0.007}
  exploration_fraction: 0.2
  exploration_final_eps: 0.04
  policy_kwargs: {net_arch: [128, 128]}
  search:
    learning_rate.start: {low: 4e-4, high: 1.5e-3, log: true}
    buffer_size: [25_000, 30_000, 40_000]
    gamma: [0.993, 0.995, 0.997]
    n_steps: [8, 12, 16, 24]
    target_update.tau: {low: 0.003, high: 0.02, log: true}
    exploration_fraction: {low: 0.1, high: 0.35}
    exploration_final_eps: {low: 0.0, high: 0.08}

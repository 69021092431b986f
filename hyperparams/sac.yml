# docs/actor-critic.md has results for Pendulum and LunarLander. The other entry takes its values from RL Baselines3 Zoo.

default: &default
  n_timesteps: 1_000_000
  policy: MlpPolicy

Pendulum-v1:
  <<: *default
  n_timesteps: 20_000
  learning_starts: 1000
  buffer_size: 20_000
  batch_size: 128
  gamma: 0.98
  learning_rate: 0.001
  policy_kwargs: {net_arch: [64, 64]}

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 50_000
  learning_starts: 0
  buffer_size: 50_000
  batch_size: 512
  gamma: 0.9999
  tau: 0.01
  train_freq: 32
  gradient_steps: 32
  ent_coef: 0.1
  use_sde: true  # noise that persists is what rocks the car up the hill
  policy_kwargs: {net_arch: [64, 64], log_std_init: -3.67, use_expln: true}

LunarLanderContinuous-v3:
  <<: *default
  n_timesteps: 280_000
  n_envs: 2
  normalize: {norm_obs: true, norm_reward: false}
  learning_starts: 2000
  buffer_size: 100_000
  batch_size: 128
  gamma: 0.993
  n_steps: 10
  tau: 0.02
  ent_coef: auto_0.2
  learning_rate: lin_1.5e-3
  policy_kwargs: {net_arch: [64, 64]}

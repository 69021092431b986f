default: &default
  policy: MlpPolicy
  n_timesteps: 2e5
  learning_rate: 1e-3
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  train_freq: 2
  double: true
  target_update: {type: polyak, tau: 0.01}
  exploration_fraction: 0.2
  exploration_final_eps: 0.02

# The next four are the winners of benchmarks/tuned.py, to the last digit, so that they repeat its scores.
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 5e4
  n_envs: 4
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: {type: linear, start: 0.0006245286014262514}
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  gamma: 0.99
  train_freq: 1
  gradient_steps: 2
  n_steps: 5
  double: false
  dueling: true
  loss: mse
  target_update: {type: polyak, tau: 0.026164750619825157}
  exploration_fraction: 0.2
  exploration_final_eps: 0.08020024372519459
  policy_kwargs: {net_arch: [64, 64]}

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 4
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: {type: linear, start: 0.004970027403357704}
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  gamma: 0.99
  train_freq: 1
  gradient_steps: 4
  n_steps: 1
  double: false
  dueling: false
  target_update: {type: polyak, tau: 0.013622917510006043}
  exploration: thompson
  n_heads: 5
  prior_scale: 20.35407473255835
  policy_kwargs: {net_arch: [128, 128]}

MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 1.2e5
  n_envs: 4
  env_wrapper: [{gymnasium.wrappers.RescaleObservation: {min_obs: -2, max_obs: 2}}]
  learning_rate: {type: linear, start: 0.0016183306521720345}
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  gamma: 0.99
  train_freq: 1
  gradient_steps: 2
  n_steps: 5
  double: false
  dueling: true
  target_update: {type: polyak, tau: 0.012053867156536629}
  exploration: thompson
  n_heads: 5
  prior_scale: 49.63874463350959
  policy_kwargs: {net_arch: [64, 64]}

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 1e5
  n_envs: 4
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: {type: linear, start: 0.000971278601892035}
  batch_size: 64
  buffer_size: 25_000
  learning_starts: 1000
  gamma: 0.993
  train_freq: 1
  gradient_steps: 4
  n_steps: 12
  double: true
  dueling: true
  loss: mse
  target_update: {type: polyak, tau: 0.015469814728721214}
  exploration_fraction: 0.23008298267023394
  exploration_final_eps: 0.0768179920599369
  policy_kwargs: {net_arch: [128, 128]}

FrozenLake-v1:
  <<: *default
  n_timesteps: 1e5
  learning_rate: lin_1e-3
  loss: mse
  exploration_fraction: 0.3
  exploration_final_eps: 0.1

# Dithering does not find the treasure: this is the baseline for bootstrapped_dqn's entry, with its settings.
sb3_ext/DeepSea-v0:
  policy: MlpPolicy
  env_kwargs: {size: 20}
  n_timesteps: 2e5
  learning_rate: 1e-3
  batch_size: 128
  buffer_size: 100_000
  learning_starts: 200
  train_freq: 10
  double: true
  loss: mse
  target_update: {type: hard, every: 4}
  policy_kwargs: {net_arch: [20]}

# Ours: levels whose reward random play hardly ever finds, each with a sentence. They need the extra `envpool`.
MiniGrid-UnlockPickup-v0: &instructed
  n_timesteps: 4e5
  env_backend: envpool
  n_envs: 16
  buffer_size: 1e5
  learning_starts: 5000
  batch_size: 128
  train_freq: 1
  learning_rate: 5e-4
  double: true
  n_steps: 3
  target_update_interval: 5000
  exploration: {type: epsilon, decay_steps: 100000}
  language: &minigrid
    events: minigrid
    payment: once
    instruction: pick up the key, unlock the door, drop the key, then pick up the box

MiniGrid-BlockedUnlockPickup-v0:
  <<: *instructed
  n_timesteps: 1e6
  language:
    <<: *minigrid
    instruction: pick up the ball, drop it, pick up the key, unlock the door, drop the key, then pick up the box

# The protocol of Mnih et al. (2015), with Adam as in Hessel et al. (2018). Not scored.
atari:
  policy: CnnPolicy
  n_timesteps: 1e7
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  evaluation: {steps: 10_000, epsilon: 0.05}
  learning_rate: 6.25e-5
  batch_size: 32
  buffer_size: 1_000_000
  learning_starts: 20_000
  train_freq: 4
  target_update: {type: hard, every: 2000}
  exploration_fraction: 0.025
  exploration_final_eps: 0.01
  policy_kwargs: {optimizer_kwargs: {eps: 1.5e-4}}

# Needs `pip install minatar`. benchmarks/minatar_breakout.py scores it.
MinAtar/Breakout-v0:
  policy: CnnPolicy
  n_timesteps: 5e5
  n_envs: 16
  learning_rate: {type: linear, start: 1e-3, end: 1e-4}
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 5000
  train_freq: 1
  target_update: {type: polyak, tau: 0.02}
  n_steps: 3
  double: true
  dueling: true
  exploration_fraction: 0.2
  exploration_final_eps: 0.01

# Where the studies of tuned.py start, and what they search. Sizes are kept to what a run of about a minute allows.
.start: &start
  policy: MlpPolicy
  n_envs: 4
  learning_rate: {type: linear, start: 1e-3}
  batch_size: 128
  buffer_size: 100_000
  learning_starts: 1000
  gamma: 0.99
  train_freq: 1
  gradient_steps: 2
  n_steps: 3
  double: true
  dueling: true
  target_update: {type: polyak, tau: 0.02}
  policy_kwargs: {net_arch: [128, 128]}

.search: &search
  learning_rate.start: {low: 5e-4, high: 5e-3, log: true}
  batch_size: [64, 128]
  double: [false, true]
  dueling: [false, true]
  target_update.tau: {low: 0.003, high: 0.1, log: true}

CartPole-v1:
  <<: *start
  n_timesteps: 5e4
  normalize: {norm_obs: true, norm_reward: false}
  batch_size: 64
  n_steps: 10
  loss: mse
  target_update: {type: polyak, tau: 0.01}
  exploration_fraction: 0.2
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [64, 64]}
  search:
    <<: *search
    n_steps: [3, 5, 10]
    exploration_final_eps: {low: 0.0, high: 0.1}

# Where every step costs the same, an ensemble with random priors explores far better than epsilon does.
Acrobot-v1: &ensemble
  <<: *start
  n_timesteps: 1e5
  learning_rate: {type: linear, start: 4e-3}
  target_update: {type: polyak, tau: 0.01}
  exploration: thompson
  n_heads: 5
  prior_scale: 10
  search:
    <<: *search
    learning_rate.start: {low: 1.5e-3, high: 8e-3, log: true}
    target_update.tau: {low: 0.003, high: 0.05, log: true}
    buffer_size: [30_000, 100_000]
    gamma: [0.985, 0.99, 0.995]
    n_steps: [1, 2, 3, 5]
    prior_scale: {low: 3.0, high: 50.0, log: true}

MountainCar-v0:
  <<: *ensemble
  n_timesteps: 1.2e5
  env_wrapper:
    - gymnasium.wrappers.RescaleObservation: {min_obs: -2, max_obs: 2}
  policy_kwargs: {net_arch: [64, 64]}

LunarLander-v3:
  <<: *start
  n_timesteps: 1e5
  gamma: 0.995
  n_steps: 5
  exploration_fraction: 0.15
  exploration_final_eps: 0.05
  search:
    <<: *search
    buffer_size: [30_000, 100_000]
    gamma: [0.99, 0.995, 0.997]
    gradient_steps: [2, 4]
    n_steps: [1, 2, 3, 5]
    exploration_fraction: {low: 0.05, high: 0.5}
    exploration_final_eps: {low: 0.0, high: 0.15}

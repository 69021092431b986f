# PPO.
# Values are those published by the RL Baselines3 Zoo (Raffin, 2020; MIT licence), except where marked "ours".

default:  # ours
  n_timesteps: 5e5
  n_envs: 4
  n_steps: 512

CartPole-v1:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  learning_rate: lin_1e-3
  clip_range: lin_0.2
  gamma: 0.98
  gae_lambda: 0.8

Acrobot-v1: &normalized
  n_timesteps: 1e6
  n_envs: 16
  normalize: true
  n_steps: 256
  n_epochs: 4
  gae_lambda: 0.94

MountainCar-v0:
  <<: *normalized
  n_steps: 16
  gae_lambda: 0.98

LunarLander-v3: &lander
  n_timesteps: 1e6
  n_envs: 16
  n_steps: 1024
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01

LunarLanderContinuous-v3: *lander

FrozenLake-v1:  # ours
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 128
  batch_size: 256
  learning_rate: lin_1e-3
  gae_lambda: 0.8

Pendulum-v1:
  n_timesteps: 1e5
  n_envs: 4
  n_steps: 1024
  learning_rate: 1e-3
  gamma: 0.9
  use_sde: true
  sde_sample_freq: 4

# Ours: levels whose reward random play hardly ever finds, each with a sentence. They need the extra `envpool`.
MiniGrid-UnlockPickup-v0: &instructed
  n_timesteps: 3e5
  env_backend: envpool
  n_envs: 32
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  learning_rate: 1e-3
  ent_coef: 0.01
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

MiniGrid-KeyCorridorS3R3-v0: &corridor
  <<: *instructed
  n_timesteps: 1e6
  language:
    <<: *minigrid
    instruction: pick up the key, unlock the door, drop the key, then pick up the ball

MiniGrid-KeyCorridorS4R3-v0:
  <<: *corridor
  n_timesteps: 3e6

MiniGrid-ObstructedMaze-2Dlh-v0:
  <<: *instructed
  n_timesteps: 1e6
  language:
    <<: *minigrid
    instruction: open the box, pick up the key, unlock the door, drop the key, then pick up the ball

BabyAI-PutNextLocal-v0:
  <<: *instructed
  n_timesteps: 1e6
  language: {events: minigrid, payment: once, instruction_from: mission}

sb3_ext/MontezumaTask-v0:  # ours
  n_timesteps: 2e6
  env_kwargs: {task: first-key, max_steps: 500}
  n_envs: 16
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: 1e-3
  ent_coef: 0.01
  language:
    events: montezuma
    payment: once
    instruction: >-
      climb down the middle ladder, jump onto the rope, reach the right ledge, climb down the right ladder,
      pass the skull, climb up the left ladder, then pick up the key

atari:
  n_timesteps: 1e7
  n_envs: 8
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01

tasks:
  CartPole-v1: null
  swing:
    env: Acrobot-v1
    env_kwargs:
      max_episode_steps: 20
    reward_scale: 0.5
    reference_return: -5
engine: fused
normalize: true
buffer_size: 100
batch_size: 8
learning_starts: 32
train_freq: 4
learning_rate: lin_0.01
exploration_fraction: 0.9
double: true
target_update_interval: 48
policy_kwargs:
  encoder_arch:
  - 4
  net_arch:
  - 8
n_timesteps: 192

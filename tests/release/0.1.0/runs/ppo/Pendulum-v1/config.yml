env_kwargs:
  max_episode_steps: 25
engine: fused
normalize: true
n_envs: 2
n_steps: 16
batch_size: 16
n_epochs: 2
learning_rate: lin_0.01
clip_range: lin_0.2
policy_kwargs:
  net_arch:
  - 8
n_timesteps: 192

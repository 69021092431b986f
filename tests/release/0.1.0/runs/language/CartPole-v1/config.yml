engine: torch
language:
  model: language_model
  instruction: push to the left
  actions:
  - LEFT
  - RIGHT
  coef: lin_2
  append_history: actions
n_envs: 2
n_steps: 16
batch_size: 16
n_epochs: 2
learning_rate: 0.01
policy_kwargs:
  net_arch:
  - 8
n_timesteps: 192

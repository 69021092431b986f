BabyAI-PutNextLocal-v0:
  env_wrapper:
    - sb3_ext.language.minigrid.OneHotView
    - sb3_ext.language.instruction_observation.InstructionObservation  # each episode has another room and mission
  language: {model: models/put-next, instruction_from: mission, coef: 0.5}
  n_timesteps: 4e4
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: 1e-3
  ent_coef: 0.01

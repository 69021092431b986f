# Trial 1 of the study dqn-CartPole-v1. A score is the final evaluation.
# In-study score: 34.0 (seed 0: 34.0)
# Fresh-seed score: 9.0 (seed 10000: 9.0)
# This repeats seed 0 exactly, with the same library versions on the same kind of processor:
#   sb3-ext train --algo dqn --env CartPole-v1 -conf studies/dqn-CartPole-v1/best.yml --seed 0 --num-threads 1 --eval-freq 32 --eval-episodes 1 --device cpu
CartPole-v1:
  n_timesteps: 64
  engine: torch
  buffer_size: 64
  batch_size: 8
  learning_starts: 16
  policy_kwargs:
    net_arch:
    - 4
  learning_rate: 0.2738851298075391
  double: false
  n_steps: 1

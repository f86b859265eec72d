# Acrobot with DQN. Long returns carry its one, late success back to the first steps.
env:
  id: Acrobot-v1
steps: 120_000
actor:
  unroll: 16
algorithm:
  type: dqn
  learning_rate: {start: 1e-3, end: 0}
  n_step: 8
  exploration: {most: 0.5, least: 0.01}

# The Procgen benchmark: easy mode, all levels, with the PPO settings of Cobbe et al. (2020).
env:
  id: procgen:starpilot
  args: {distribution_mode: easy, num_levels: 0}
steps: 25_000_000
network:
  type: impala
actor:
  envs: 64
  unroll: 256
algorithm:
  batch_steps: 16384
  minibatch_steps: 2048
  epochs: 3
  learning_rate: 5e-4
  optimizer: adam
  advantage_floor: 0
  gamma: 0.999
  gae_lambda: 0.95
  clip: 0.2
  correction: decoupled
  entropy_weight: 0.01
  value_weight: 0.5
  max_gradient_norm: 0.5
  normalize_rewards: true

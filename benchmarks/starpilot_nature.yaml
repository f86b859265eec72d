# The first row of the comparison with other systems. It measures speed, not learning.
env:
  id: procgen:starpilot
  args: {distribution_mode: easy, num_levels: 0}
steps: 25_000_000
network:
  type: nature
actor:
  envs: 64
  unroll: 32
algorithm:
  batch_steps: 2048
  minibatch_steps: 512
  epochs: 1
  optimizer: adam
  learning_rate: 5e-4
  correction: adaptive
  advantage_floor: 0
  gae_lambda: 0.9
  value_weight: 0.5

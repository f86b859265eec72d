# One level of StarPilot with the Nature CNN and Adam: settings that every peer can follow.
env:
  id: procgen:starpilot
  args: {distribution_mode: easy, num_levels: 1}
steps: 400_000
network:
  type: nature
actor:
  envs: 64
  unroll: 32
algorithm:
  batch_steps: 2048
  minibatch_steps: 256
  epochs: 2
  optimizer: adam
  learning_rate: 5e-4
  gamma: 0.99
  gae_lambda: 0.9
  correction: adaptive
  advantage_floor: 0
  value_weight: 0.5

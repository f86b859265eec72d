# One level of StarPilot, which a laptop learns in minutes. Random play scores about 0.4.
format: 1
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
  learning_rate: 5e-4
  gamma: 0.99
  gae_lambda: 0.9

# All levels of StarPilot in few steps. Impoola and Muon help here only together.
env:
  id: procgen:starpilot
  args: {distribution_mode: easy, num_levels: 0}
steps: 1_000_000
network:
  type: impoola
actor:
  envs: 64
  unroll: 64
algorithm:
  batch_steps: 4096
  minibatch_steps: 256
  epochs: 2
  optimizer: muon
  weight_decay: null
  learning_rate: 5e-4
  gamma: 0.99
  gae_lambda: 0.9
  value_weight: 0.5
  advantage_floor: 0
  correction: decoupled  # Muon moves far in an update, and the others clip around older weights

# PPO on 1,024 batched pendulums, with settings that every peer can follow. Run it from this folder.
env: pendulums:Pendulums
steps: 3_000_000
actor:
  count: 1
  envs: 1024
  unroll: 32
algorithm:
  batch_steps: 32768
  minibatch_steps: 8192
  epochs: 4
  optimizer: adam
  learning_rate: 1e-3

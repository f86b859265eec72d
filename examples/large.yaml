# A large job in one file: 256 environments, 8 GPUs, 11M parameters, several action heads, an
# annealed entropy bonus and a curriculum. Run it from this folder.
env:
  id: own_envs:Courier-v0
  args: {size: 4}
  wrappers:
    - type: own_envs:CourierWithMap
curriculum:
  - {args: {size: 8}, at_return: 8, at_steps: 2e6}
steps: 20e6
network:
  type: impala
  width: 4
  hidden: 1024
actor:
  count: 4
  envs: 64
  unroll: 32
  device: auto
algorithm:
  batch_steps: 8192
  minibatch_steps: 2048
  epochs: 2
  optimizer: adam
  learning_rate: {start: 3e-4, end: 3e-5, shape: cosine}
  entropy_weight: {start: 0.02, end: 0.002, steps: 10e6}
  max_kl: 0.05
learner:
  count: 8
checkpoint:
  every_updates: 25

# SAC at the sizes and updates at which trainers are compared: an actor and plain twin critics of
# 256 by 256, a minibatch of 256 for every two steps, and the actor on every second minibatch.
env:
  id: HalfCheetah-v5
steps: 20_000
network:
  hidden: [256, 256]
  normalize_observations: false
algorithm:
  type: sac
  critic: plain
  minibatch_steps: 256
  policy_delay: 2
  optimizer: adam
  learning_rate: 1e-3
  n_step: 1
  tau: 0.01
replay:
  samples_per_insert: 128

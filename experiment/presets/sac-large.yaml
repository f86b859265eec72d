# SAC at about the size of XQC (Palenicek et al., 2025), for a GPU. Choose another task with --env.
# It has not been trained to its end, and the defaults' scores say nothing of it.
env:
  id: HalfCheetah-v5
steps: 1_000_000
network:
  hidden: [512, 512, 512, 512]
algorithm:
  type: sac
  optimizer: adam
  learning_rate: {start: 3e-4, end: 3e-5}
  n_step: 1
  tau: 0.005
  policy_delay: 3
replay:
  samples_per_insert: 512  # two minibatches of 256 for each step

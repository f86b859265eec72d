format: 1
env:
  id: Pendulum-v1
  args: {}
  wrappers: []
  processes: 0
  timeout_seconds: 120.0
  action_masks: true
  frame_stack: 1
curriculum: []
dataset:
start_from:
steps: 1500
updates:
target_return:
seed: 1
network:
  type: mlp
  args: {}
  hidden: 8
  width: 1
  pooled: false
  memory: none
  memory_size: 128
  normalize_observations: false
  precision: auto
actor:
  count: 1
  envs: 4
  unroll: 16
  device: cpu
  threads:
algorithm:
  type: sac
  like:
  batch_steps: 4096
  minibatch_steps: 256
  epochs: 1
  learning_rate: 0.001
  gamma: 0.99
  max_gradient_norm: 100.0
  normalize_rewards: false
  tau: 0.01
  policy_delay: 2
  initial_temperature: 0.1
  target_entropy:
learner:
  count: 1
  device: auto
  threads:
  compile: false
  prefetch:
  straggler_seconds: 30.0
  timeout_seconds: 300.0
  max_bad_updates: 10
checkpoint:
  every_seconds: 300.0
  every_updates:
  keep: 1
replay:
  max_bytes: 256000000
  max_items:
  max_steps: 1000000
  on_full:
  sampler: prioritized
  priority_exponent: 1.0
  max_times_sampled:
  max_policy_lag:
  max_age_seconds:
  min_size: 64
  samples_per_insert: 128.0
  ratio_tolerance: 1024.0
  max_decoded_bytes: 512000000
  tables: {}
  snapshot_dir:
  snapshot_seconds: 300.0
  max_weights_bytes: 512000000
  max_streams: 4096
  max_producers: 1024
  reconnect_seconds: 3.0
  credit_seconds: 30.0

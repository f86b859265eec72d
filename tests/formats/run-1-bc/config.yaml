format: 1
env:
  id: CartPole-v1
  args: {}
  wrappers: []
  processes: 0
  timeout_seconds: 120.0
  action_masks: true
  frame_stack: 1
curriculum: []
dataset:
  path: first/data
  epochs: 1
  held_out:
  evaluate_updates: 200
start_from:
steps:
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
  envs: 16
  unroll: 8
  device: cpu
  threads:
algorithm:
  type: bc
  like:
  args: {}
  batch_steps: 256
  minibatch_steps: 256
  epochs: 1
  learning_rate: 0.001
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  correction: decoupled
  entropy_weight: 0.01
  value_weight: 0.5
  max_gradient_norm: 0.5
  max_kl:
  normalize_rewards: false
  n_step: 3
  target_updates: 32
  importance_exponent: 0.4
  exploration:
    most: 1.0
    least: 0.001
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
  keep: 3
replay:
  max_bytes: 256000000
  max_items:
  max_steps: 65536
  on_full:
  sampler: uniform
  priority_exponent: 1.0
  max_times_sampled: 1
  max_policy_lag:
  max_age_seconds:
  min_size: 1
  samples_per_insert:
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

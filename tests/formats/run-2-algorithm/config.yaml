format: 2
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
start_from:
steps: 3000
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
  initial_deviation:
actor:
  count: 1
  envs: 4
  unroll: 8
  device: cpu
  threads:
algorithm:
  type: own_loss:Q
  like: dqn
  batch_steps: 256
  minibatch_steps: 256
  epochs: 1
  learning_rate: 0.001
  optimizer: adam
  muon_scale: 10.0
  weight_decay:
  gamma: 0.99
  max_gradient_norm: 10.0
  normalize_rewards: false
  n_step: 3
  td_loss: huber
  target_updates: 32
  importance_exponent: 0.4
  exploration:
    most: 1.0
    least: 0.001
  args: {}
  gae_lambda: 0.95
  entropy_weight: 0.01
  value_weight: 0.5
  max_kl:
  clip: 0.2
  correction: decoupled
  advantage_floor: 0.0
learner:
  count: 1
  device: auto
  threads:
  compile: false
  cuda_graph: false
  prefetch:
  publish_bf16: false
  fixed_lag:
  straggler_seconds: 30.0
  timeout_seconds: 300.0
  max_bad_updates: 10
checkpoint:
  every_seconds: 300.0
  every_updates:
  keep: 3
eval:
  every_steps:
  episodes: 10
  max_steps: 100000
  sample: false
  env_args: {}
  held_out: false
  video: false
  target_return:
  patience:
loggers: []
replay:
  max_bytes: 256000000
  max_items:
  max_steps: 1000000
  on_full:
  sampler: prioritized
  priority_exponent: 0.6
  max_times_sampled:
  max_policy_lag:
  max_age_seconds:
  min_size: 32
  samples_per_insert: 8.0
  ratio_tolerance: 1024.0
  max_decoded_bytes: 512000000
  max_shared_bytes: 256000000
  tables: {}
  snapshot_dir:
  snapshot_seconds: 300.0
  max_weights_bytes: 512000000
  max_streams: 4096
  max_producers: 1024
  reconnect_seconds: 3.0
  credit_seconds: 30.0

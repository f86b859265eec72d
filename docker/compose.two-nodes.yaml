# Two shards and two learner nodes, to rehearse a cluster on one machine.
x-shards: &shards
  HEADRACE_REPLAY: replay:50051,replay-2:50051

services:
  replay-2:
    profiles: !reset []
  # With compose.gpu.yaml, each node takes one GPU.
  learner:
    environment: {<<: *shards, PET_NNODES: "2", PET_NODE_RANK: "0", CUDA_VISIBLE_DEVICES: "0"}
  learner-2:
    profiles: !reset []
    environment: {<<: *shards, PET_NNODES: "2", PET_NODE_RANK: "1", CUDA_VISIBLE_DEVICES: "1"}
  actor:
    environment: *shards
  inference:
    environment: *shards

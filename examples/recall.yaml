# A task that needs a memory. Run it from this folder: headrace train recall.yaml
env:
  id: own_envs:Recall-v0
steps: 200_000
target_return: 0.95
network:
  memory: lstm
  memory_size: 64
actor:
  unroll: 16

# What compose and Kubernetes train. `headrace train docker/inputs/experiment.yaml` runs it locally.
env: CartPole-v1
steps: 5e6
target_return: 475
checkpoint:
  every_seconds: 60
learner:
  timeout_seconds: 120 # how long a lost node holds the others up
replay:
  max_bytes: 256MB # for each shard; its memory limit must follow (docs/deployment.md)
  credit_seconds: 5 # how long a lost actor can keep room in the table

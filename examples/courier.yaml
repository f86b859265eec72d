# Dict observations and three masked action heads. Run it from this folder.
env:
  id: own_envs:Courier-v0
steps: 300_000
target_return: 9
algorithm:
  gamma: 0.95

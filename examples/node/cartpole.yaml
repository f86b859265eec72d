# What cartpole.js is to Headrace: `headrace train cartpole.yaml`.
env:
  id: remote
  listen: 127.0.0.1:50060
  observation_space: {type: box, low: [-4.8, -.inf, -0.42, -.inf], high: [4.8, .inf, 0.42, .inf]}
  action_space: {type: discrete, n: 2}
target_return: 475

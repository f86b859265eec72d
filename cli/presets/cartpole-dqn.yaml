# CartPole with DQN, until the actors that explore least have solved it.
env:
  id: CartPole-v1
steps: 1_000_000
target_return: 475
network:
  hidden: 128
  normalize_observations: true
algorithm:
  type: dqn
  target_updates: 8
  exploration: {most: 0.4}
replay:
  max_steps: 100_000

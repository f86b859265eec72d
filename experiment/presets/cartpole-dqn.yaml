# CartPole with DQN. The greedy policy swings between updates until the learning rate has run down.
format: 1
env:
  id: CartPole-v1
steps: 150_000
network:
  hidden: 128
  normalize_observations: true
algorithm:
  type: dqn
  learning_rate: {start: 1e-3, end: 0}
  target_updates: 4
  exploration: {most: 0.4}
replay:
  max_steps: 100_000

# CartPole, until it is solved.
env:
  id: CartPole-v1
steps: 1_000_000
target_return: 475

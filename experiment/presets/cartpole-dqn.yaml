# CartPole with DQN. The greedy policy swings between updates until the learning rate has run down.
env:
  id: CartPole-v1
steps: 150_000
algorithm: dqn

# Continuous control, until the pendulum is swung up and held. Random play scores about -1,200.
env:
  id: Pendulum-v1
steps: 500_000
target_return: -250

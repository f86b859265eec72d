# One level of StarPilot, which a laptop learns in minutes. Random play scores about 0.4.
env:
  id: procgen:starpilot
  args: {distribution_mode: easy, num_levels: 1}
steps: 400_000

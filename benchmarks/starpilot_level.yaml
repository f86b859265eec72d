# One level of StarPilot, with every setting left to Headrace.
env:
  id: procgen:starpilot
  args: {distribution_mode: easy, num_levels: 1}

# Stacks of four frames in batches of 4,096 steps, within a replay budget of 80 MB.
# Stacked and raw, one batch would be 201 MB.
env:
  id: procgen:starpilot
  args: {num_levels: 1}
  frame_stack: 4
steps: 400_000
actor:
  envs: 64
algorithm:
  batch_steps: 4096
replay:
  max_bytes: 80MB

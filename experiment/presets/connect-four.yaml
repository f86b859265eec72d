# Connect Four, by self-play. Needs the `pettingzoo` extra.
env: pettingzoo:pettingzoo.classic.connect_four_v3
steps: 500_000

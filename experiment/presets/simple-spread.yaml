# Three agents learn to cover three landmarks, with one policy. Needs the `pettingzoo` extra.
env: pettingzoo:mpe2.simple_spread_v4
steps: 1_000_000

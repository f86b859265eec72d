"""Cuts a rank's batch into its part of each minibatch.

All ranks draw for the whole batch. So where the minibatches divide a trajectory (`of_steps`) or a
rank's batch (`of_trajectories`) evenly, they are the same with any number of ranks.
"""

import torch

from ..agents.trajectories import BatchSlice, Steps, whole


def of_trajectories(layout: BatchSlice, count: int, generator: torch.Generator) -> list[Steps]:
    """Of every `count` trajectories in a row, each minibatch gets one at random."""
    device = generator.device
    groups = layout.size // count
    draws = torch.rand(layout.total, generator=generator, device=device)
    draws = draws[layout.offset : layout.offset + groups * count].view(groups, count)
    rows = torch.arange(layout.size, device=device)
    parts = list((draws.argsort(1) + rows[: groups * count : count, None]).unbind(1))
    for row in range(groups * count, layout.size):  # the ranks' leftovers go to different ones
        turn = (layout.offset + row) % count
        parts[turn] = torch.cat((parts[turn], rows[row : row + 1]))
    return [whole(part, layout.length) for part in parts]


def of_steps(layout: BatchSlice, count: int, generator: torch.Generator) -> list[Steps]:
    """Each trajectory gives every minibatch an equal, random part of its steps."""
    device = generator.device
    draws = torch.rand(layout.total, layout.length + 1, generator=generator, device=device)
    draws = draws[layout.offset : layout.offset + layout.size]
    order = draws[:, 0].argsort()
    times = draws[order, 1:].argsort(1).T.reshape(-1, 1)
    rows = order.repeat(layout.length)[:, None]
    parts = zip(rows.tensor_split(count), times.tensor_split(count), strict=True)
    return [Steps(*part) for part in parts]

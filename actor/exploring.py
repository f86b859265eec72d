"""How much each environment explores when actions are chosen by their values."""

import math

import torch

from ..agents.spec import Exploration

_GOLDEN = (math.sqrt(5) - 1) / 2


def spread_epsilons(exploration: Exploration, count: int, ticket: int) -> torch.Tensor:
    """Falling. Each actor spans the range, since none can count on the others being there.

    Its ticket shifts its rates into the gaps that earlier actors left.
    """
    places = (torch.arange(count) + (0.5 + ticket * _GOLDEN) % 1) / count
    return torch.pow(exploration.least / exploration.most, places) * exploration.most

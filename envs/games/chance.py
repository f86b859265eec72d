"""Random moves, among those that the masks allow."""

import numpy as np

from ...core.spaces import Spaces, mask_name
from ..vector import Arrays
from .rounds import Asked


def random_actions(spaces: Spaces, asked: Asked, random: np.random.Generator) -> Arrays:
    actions = {}
    for name, head in spaces.policies[asked.policy].spaces.actions.items():
        draws = random.random((len(asked.seats), head.size), np.float32)
        allowed = asked.observations.get(mask_name(name), True)
        if head.kind == "choice":
            actions[name] = np.where(allowed, draws, -1).argmax(1)
        else:
            actions[name] = (draws < 0.5) & allowed if head.kind == "bits" else 2 * draws - 1
    return actions

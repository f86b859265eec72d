"""Makes a replay buffer favour recent trajectories, by `algorithm.recency_exponent`.

If all trajectories are equally likely, the first ones are replayed many times more often than the
latest, since they spend longer in the buffer. The errors that the present policy acts on are then
a small part of the loss, and are slow to be corrected.

Scaling each priority by a power of the time at which its trajectory was collected needs no sweep
over old priorities, and favours the same share of a run whatever its length.
"""

import numpy as np

from ..core.codec import Array
from .spec import RunSpec

_HEAD_START_UPDATES = 32
"""Time is counted from this many updates before the first, so that the first data has a chance."""
_UNIT_UPDATES = 10_000
"""The factor is 1 at about this update, which keeps it within the range of a priority."""


def recency_factors(spec: RunSpec, versions: Array) -> Array:
    """Returns the factor, (...), of each trajectory's priority.

    Args:
        spec: the spec of the running learner.
        versions: (..., T), the field `policy_version`.
    """
    updates = np.maximum(0, versions[..., -1] - spec.first_version + spec.first_update)
    times = (updates + _HEAD_START_UPDATES) / _UNIT_UPDATES
    return np.asarray(times ** spec.agent.get("recency_exponent", 0))

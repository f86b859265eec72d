"""Gathers single steps into trajectories."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.codec import Array, as_array, signature_of
from ..core.errors import RefusedError
from ..core.signature import Signature, check_match

log = logging.getLogger(__name__)


class HeldStep(NamedTuple):
    rows: dict[str, Array]
    policy_version: int


class Cut(NamedTuple):
    trajectory: dict[str, Array]
    policy_version: int


class Cutter:
    """Holds steps until they make a trajectory.

    Changes nothing until `clear`, so a step whose `put` timed out can be appended again.
    """

    def __init__(self, length: int) -> None:
        if length < 1:
            raise RefusedError(f"A trajectory's length must be at least 1, not {length}.")
        self._length = length
        self._owner = os.getpid()
        self._steps: list[HeldStep] = []
        self._signature: Signature | None = None

    def append(self, step: Mapping[str, ArrayLike], policy_version: int, last: bool) -> Cut | None:
        """Holds the step, or returns the trajectory that it completes."""
        # Copied, since environments reuse their buffers.
        rows = {name: as_array(name, value)[np.newaxis].copy() for name, value in step.items()}
        signature = signature_of(rows)
        self._signature = self._signature or signature
        check_match(self._signature, signature)
        if last or len(self._steps) + 1 == self._length:
            return _join([*self._steps, HeldStep(rows, policy_version)])
        self._steps.append(HeldStep(rows, policy_version))
        return None

    def rest(self) -> Cut | None:
        return _join(self._steps) if self._steps else None

    def clear(self) -> None:
        self._steps.clear()

    def __del__(self) -> None:
        if getattr(self, "_steps", None) and os.getpid() == self._owner:
            log.warning("A step writer was let go with %d steps. Call cut().", len(self._steps))


def _join(steps: list[HeldStep]) -> Cut:
    trajectory = {name: np.concatenate([s.rows[name] for s in steps]) for name in steps[0].rows}
    return Cut(trajectory, min(step.policy_version for step in steps))

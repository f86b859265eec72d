"""What a request must look like. One that did not would spoil the whole batch that it joined."""

import math

import numpy as np

from ..agents.inference import Arrays
from ..agents.spec import RunSpec
from ..core.errors import RefusedError
from .batcher import Request

_STATE = "the state"


class RequestLayout:
    def __init__(self, spec: RunSpec, exploration: Arrays) -> None:
        """`exploration` is what the policy gives any actor."""
        frames = spec.env.frame_stack
        (spaces,) = spec.spaces.each
        parts = {name: part.stacked(frames) for name, part in spaces.observations.items()}
        self._rows = {name: (np.dtype(part.dtype), part.shape) for name, part in parts.items()}
        self._rows |= {name: (rows.dtype, rows.shape[1:]) for name, rows in exploration.items()}
        if size := spec.network.state_size:
            self._rows[_STATE] = (np.dtype(np.float32), (size,))
        self._sizes = {name: np.array(part.sizes) for name, part in parts.items() if part.sizes}
        self._envs = spec.actor.envs * max(1, len(spec.spaces.agents))

    @property
    def most_bytes(self) -> int:
        return self._envs * sum(t.itemsize * math.prod(shape) for t, shape in self._rows.values())

    def check(self, request: Request) -> None:
        arrays = request.observations | ({} if request.state is None else {_STATE: request.state})
        if arrays.keys() != self._rows.keys():
            raise RefusedError(f"The policy takes {sorted(self._rows)}, not {sorted(arrays)}.")
        count = next(iter(arrays.values())).shape[:1]
        for name, array in arrays.items():
            dtype, shape = self._rows[name]
            if not count or (array.dtype, array.shape) != (dtype, (*count, *shape)):
                raise RefusedError(
                    f"{name!r} is {array.dtype} of {array.shape}, and should be rows of {dtype} "
                    f"of {shape}, as many as the other inputs have."
                )
        self.check_count(*count)
        for name, sizes in self._sizes.items():
            if ((arrays[name] < 0) | (arrays[name] >= sizes)).any():
                raise RefusedError(f"{name!r} has a category outside its space.")

    def check_count(self, envs: int) -> None:
        if not 0 < envs <= self._envs:
            raise RefusedError(f"A request has {envs} rows, and actor.envs allows {self._envs}.")

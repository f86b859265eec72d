"""Replays an optimiser's step as a CUDA graph: one launch in place of hundreds.

A graph lasts for one update, since it has that update's batch and rates built in.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..agents.trajectories import Steps
from ..core.errors import ConfigError, describe


class Outcome(NamedTuple):
    """Of one step of an optimiser."""

    names: tuple[str, ...]
    values: Tensor


Step = Callable[[Steps], Outcome]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    steps: Steps
    """Where the graph reads which steps to train on."""
    outcome: Outcome

    def replay(self, steps: Steps) -> Outcome:
        for ours, theirs in zip(self.steps, steps, strict=True):
            ours.copy_(theirs)
        self.graph.replay()
        # Any graph's next replay may overwrite it, since all share their memory.
        return self.outcome._replace(values=self.outcome.values.clone())


class StepGraphs:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self._known: dict[Hashable, _Captured | None] = {}
        self._newest: torch.cuda.CUDAGraph | None = None
        """It keeps the pool of memory alive from one update to the next."""

    def take(self, key: Hashable, step: Step, steps: Steps) -> Outcome:
        """Steps with an equal `key` must do the same to other `steps`."""
        if not self.is_on:
            return step(steps)
        key = (key, steps.times.shape)
        if key not in self._known:  # cuDNN chooses its kernels now, which it cannot in a capture
            self._known[key] = None
            return step(steps)
        captured = self._known[key] = self._known[key] or self._capture(step, steps)
        return captured.replay(steps)

    def end_update(self) -> None:
        self._known.clear()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def _capture(self, step: Step, steps: Steps) -> _Captured:
        """`torch.cuda.graph` would wait for the GPU and empty its caches, in every update."""
        graph = torch.cuda.CUDAGraph()
        steps = Steps(steps.rows.clone(), steps.times.clone())
        pool = self._newest.pool() if self._newest else None
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                # Other threads copy batches and weights meanwhile.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    outcome = step(steps)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            raise ConfigError(
                "A step cannot be captured in a CUDA graph, as when a loss or an optimiser reads "
                f"a tensor on the host. Set learner.cuda_graph to false. {describe(error)}"
            ) from error
        torch.cuda.current_stream().wait_stream(self._stream)
        self._newest = graph
        return _Captured(graph, steps, outcome)

"""One of an agent's optimisers: its gradient over chunks and ranks, its guards and its state."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..agents.agent import Optimizer
from ..agents.trajectories import Steps
from ..core.errors import ConfigError, describe
from ..nets.tensors import Tensors, as_real
from .ranks import Ranks


class Optimization:
    """An optimiser with its gradient buffer.

    Gradients gather in a buffer of its own, so nothing that is done to `.grad` can lose them.

    With a fused optimiser, nothing here waits for a GPU.
    """

    def __init__(
        self, optimizer: Optimizer, names: dict[Tensor, str], max_norm: float, ranks: Ranks
    ) -> None:
        """`names` has every parameter of the agent, as a checkpoint calls it."""
        self._optimizer = optimizer
        self._max_norm = max_norm
        self._ranks = ranks
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not self.weights or any(weight not in names for weight in self.weights):
            raise ConfigError(
                "An optimiser must hold parameters of the agent, or they would not be "
                "checkpointed. Make each an attribute of the agent."
            )
        self._by_name = {names[weight]: weight for weight in self.weights}
        self._is_alone = all(name in self._by_name for w, name in names.items() if w.requires_grad)
        sizes = [as_real(weight).numel() for weight in self.weights]
        # One all-reduce, one norm and one clip serve all the views of this.
        self.gradient = torch.zeros(sum(sizes), dtype=torch.float32, device=self.weights[0].device)
        self._views = [
            part.as_strided(as_real(weight).shape, as_real(weight).stride())
            for weight, part in zip(self.weights, torch.split(self.gradient, sizes), strict=True)
        ]
        self._is_reached = [False] * len(self.weights)
        self._may_step = False
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.register_step_pre_hook(self._check_step)

    def _check_step(self, *_: object) -> None:
        if not self._may_step:
            raise ConfigError(
                "An agent stepped its optimiser itself, which leaves out the other ranks, the "
                "clipping and the guards. Use context.step."
            )

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor

    def begin(self) -> None:
        self.gradient.zero_()
        self._is_reached = [False] * len(self.weights)
        for weight in self.weights:
            weight.grad = None

    def add_gradient(self, loss: Tensor) -> None:
        """Adds the gradient of one chunk's sum, in this optimiser's weights only."""
        inputs = None if self._is_alone else [w for w in self.weights if w.requires_grad]
        if loss.requires_grad:
            torch.autograd.backward(loss, inputs=inputs)
        for place, weight in enumerate(self.weights):
            if weight.grad is not None:
                self._views[place].add_(as_real(weight.grad))
                self._is_reached[place] = True
                weight.grad = None
        if not any(self._is_reached):
            raise ConfigError(
                "A loss reaches no parameter of the optimiser that it was given to. Look for a "
                "detach() or no_grad, or name another optimiser."
            )

    def combine(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Turns gradients of sums into the clipped gradient of the mean over all ranks' steps.

        `sums` starts with how many steps this rank had. Returns their means, and the norm.
        """
        self._is_reached = self._ranks.any(self._is_reached)
        self._ranks.all_reduce(self.gradient, sums)
        count = sums[0].clamp(min=1)
        norm = self.gradient.square().sum().sqrt() / count
        self.gradient *= (self._max_norm / (norm + 1e-6)).clamp(max=1) / count
        return sums / count, norm

    def step(self, skip: Tensor) -> None:
        """Steps the optimiser, unless `skip` is true.

        A weight with no gradient is left out, so that momentum does not move it.
        """
        if not any(self._is_reached):
            return
        for weight, view, is_reached in zip(
            self.weights, self._views, self._is_reached, strict=True
        ):
            weight.grad = _like(weight, view) if is_reached else None
        self._may_step = True
        # Apple's fused kernel is not known to heed `found_inf`.
        if self._optimizer.defaults.get("fused") and not skip.is_mps:
            self._optimizer.found_inf = skip.float()  # type: ignore[attr-defined]  # as GradScaler
            self._optimizer.step()
        elif not skip:
            self._optimizer.step()
        self._may_step = False

    def state(self) -> Tensors:
        """The optimiser's tensors, as `PARAMETER/KEY`."""
        state = {}
        for name, weight in self._by_name.items():
            for key, value in self._optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor):
                    state[f"{name}/{key}"] = value
                elif value is not None:
                    raise ConfigError(
                        f"{type(self._optimizer).__name__} keeps {key!r}, which is no tensor and "
                        "so cannot be checkpointed. Use another optimiser."
                    )
        return state

    def load(self, state: Tensors) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            weight = self._by_name[name]
            if value.shape == weight.shape and key != "step":
                # A fused step needs each moment to be laid out in memory as its weight is.
                value = torch.empty_like(weight, dtype=value.dtype).copy_(value)
            elif value.ndim or self._optimizer.defaults.get("fused"):
                value = value.to(weight.device)
            self._optimizer.state[weight][key] = value


def _like(weight: Tensor, gradient: Tensor) -> Tensor:
    if weight.is_complex():
        gradient = torch.view_as_complex(gradient.clone())
    return gradient.to(weight.dtype)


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
    """A CUDA graph replays an optimiser's step with one launch in place of hundreds. It lasts for
    one update, since it has that update's batch and rates built in.
    """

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

"""Takes an optimiser's steps: accumulates, all-reduces and clips gradients, or replays a graph."""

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
    """Wraps one of an agent's optimisers with a flat gradient buffer.

    A step is `begin`, `add_gradient` for each chunk of the minibatch, `combine`, and `step`. The
    gradients accumulate in the buffer, so nothing that an agent does to `.grad` can lose them. With
    a fused optimiser, no part of a step waits for the GPU.
    """

    def __init__(
        self, optimizer: Optimizer, names: dict[Tensor, str], max_norm: float, ranks: Ranks
    ) -> None:
        """`names` maps every parameter of the agent to its name in a checkpoint."""
        self._optimizer = optimizer
        self._max_norm = max_norm
        self._ranks = ranks
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if not self.weights or any(weight not in names for weight in self.weights):
            raise ConfigError(
                "An optimiser must hold parameters of the agent, or they would not be "
                "checkpointed. Make each an attribute of the agent."
            )
        self._by_name = {names[weight]: weight for weight in self.weights}
        self._owns_all_weights = all(
            name in self._by_name for w, name in names.items() if w.requires_grad
        )
        sizes = [as_real(weight).numel() for weight in self.weights]
        # Each weight has a view of this, so one all-reduce, one norm and one clip serve them all.
        self.gradient = torch.zeros(sum(sizes), dtype=torch.float32, device=self.weights[0].device)
        self._views = [
            part.as_strided(as_real(weight).shape, as_real(weight).stride())
            for weight, part in zip(self.weights, torch.split(self.gradient, sizes), strict=True)
        ]
        self._has_gradient = [False] * len(self.weights)
        self._may_step = False
        if isinstance(optimizer, torch.optim.Optimizer):
            optimizer.register_step_pre_hook(self._check_step)

    def scale_rates(self, factor: float) -> None:
        """Sets each learning rate to `factor` times its initial value."""
        for group, rate in zip(self._optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor

    def begin(self) -> None:
        self.gradient.zero_()
        self._has_gradient = [False] * len(self.weights)
        for weight in self.weights:
            weight.grad = None

    def add_gradient(self, loss: Tensor) -> None:
        """Adds the gradient of a chunk's summed loss, for this optimiser's weights only."""
        inputs = None if self._owns_all_weights else [w for w in self.weights if w.requires_grad]
        if loss.requires_grad:
            torch.autograd.backward(loss, inputs=inputs)
        views, gradients = [], []
        for index, weight in enumerate(self.weights):
            if (gradient := weight.grad) is not None:
                views.append(self._views[index])
                gradients.append(as_real(gradient))
                self._has_gradient[index] = True
                weight.grad = None
        if views:
            torch._foreach_add_(views, gradients)
        if not any(self._has_gradient):
            raise ConfigError(
                "A loss reaches no parameter of the optimiser that it was given to. Look for a "
                "detach() or no_grad, or name another optimiser."
            )

    def combine(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Turns the accumulated sum into the clipped mean gradient over all ranks' steps.

        `sums` holds this rank's number of steps, followed by its sum of each loss term. Returns
        `sums` averaged over all ranks' steps, and the gradient's norm before clipping.
        """
        self._has_gradient = self._ranks.any(self._has_gradient)
        self._ranks.all_reduce(self.gradient, sums)
        count = sums[0].clamp(min=1)
        norm = self.gradient.square().sum().sqrt_().div_(count)
        self.gradient /= (norm / self._max_norm).clamp_(min=1).mul_(count)
        return sums / count, norm

    def step(self, skip: Tensor) -> None:
        """Steps the optimiser, unless the scalar `skip` is true.

        A weight that got no gradient is left out, so that momentum does not move it.
        """
        if not any(self._has_gradient):
            return
        for weight, view, has_gradient in zip(
            self.weights, self._views, self._has_gradient, strict=True
        ):
            weight.grad = _as_gradient_of(weight, view) if has_gradient else None
        self._may_step = True
        # As with GradScaler, `found_inf` skips the step on the device. Apple's fused kernel is not
        # known to respect it.
        if self._optimizer.defaults.get("fused") and not skip.is_mps:
            self._optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            self._optimizer.step()
        elif not skip:
            self._optimizer.step()
        self._may_step = False

    def _check_step(self, *_: object) -> None:
        if not self._may_step:
            raise ConfigError(
                "An agent stepped its optimiser itself, which leaves out the other ranks, the "
                "clipping and the guards. Use context.step."
            )

    def state(self) -> Tensors:
        """Returns the optimiser's state tensors, keyed as `PARAMETER/KEY`."""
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
                # A fused step needs each moment to have the same memory layout as its weight.
                value = torch.empty_like(weight, dtype=value.dtype).copy_(value)
            elif value.ndim or self._optimizer.defaults.get("fused"):
                value = value.to(weight.device)
            self._optimizer.state[weight][key] = value


def _as_gradient_of(weight: Tensor, gradient: Tensor) -> Tensor:
    if weight.dtype == gradient.dtype:
        return gradient
    if weight.is_complex():
        gradient = torch.view_as_complex(gradient.clone())
    return gradient.to(weight.dtype)


class Outcome(NamedTuple):
    """The names of the loss terms of one optimiser step, and the values that it measured."""

    names: tuple[str, ...]
    values: Tensor


_StepFunction = Callable[[Steps], Outcome]


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    steps: Steps
    """The graph's static input, which says which steps of the batch to train on."""
    outcome: Outcome

    def replay(self, steps: Steps) -> Outcome:
        for static, given in zip(self.steps, steps, strict=True):
            static.copy_(given)
        self.graph.replay()
        # All graphs share one memory pool, so the next replay of any may overwrite the output.
        return self.outcome._replace(values=self.outcome.values.clone())


class StepGraphs:
    """Runs optimiser steps as CUDA graphs, which take one kernel launch in place of hundreds.

    A graph lasts for one update, because that update's batch and learning rates are built into it.
    """

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self._captures: dict[Hashable, _CapturedStep | None] = {}
        self._newest: torch.cuda.CUDAGraph | None = None
        """The newest graph is kept, so that its memory pool survives until the next update."""

    def take(self, key: Hashable, step: _StepFunction, steps: Steps) -> Outcome:
        """Returns `step(steps)`. A key's first call runs eagerly, and later ones replay a graph.

        Calls with equal keys must do the same computation, and may differ only in `steps`.
        """
        if not self.is_on:
            return step(steps)
        key = (key, steps.times.shape)
        if key not in self._captures:  # cuDNN must choose its kernels outside a capture
            self._captures[key] = None
            return step(steps)
        captured = self._captures[key] = self._captures[key] or self._capture(step, steps)
        return captured.replay(steps)

    def end_update(self) -> None:
        self._captures.clear()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def _capture(self, step: _StepFunction, steps: Steps) -> _CapturedStep:
        """Captures one step as a graph.

        This avoids `torch.cuda.graph`, which would wait for the GPU and empty its caches in every
        update.
        """
        graph = torch.cuda.CUDAGraph()
        steps = Steps(steps.rows.clone(), steps.times.clone())
        pool = self._newest.pool() if self._newest else None
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                # The mode lets other threads go on copying batches and weights meanwhile.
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
        return _CapturedStep(graph, steps, outcome)

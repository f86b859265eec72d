"""Implements `agents.agent.UpdateContext`, through which an agent takes its gradient steps."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..agents.agent import Loss
from ..agents.config import Schedule
from ..agents.trajectories import BatchSlice, Steps, Trajectories, whole_trajectory_steps
from ..core.errors import ConfigError, suggest
from ..core.stopping import Stop
from ..experiment.job import Job
from ..nets.devices import widest_float
from ..nets.layers import evaluating
from ..nets.tensors import Tensors
from .optimization import Optimization, Outcome, StepGraphs
from .ranks import Ranks
from .thread_tuner import ThreadTuner


@dataclass(frozen=True)
class RankParts:
    """All updates of one policy on a rank share these objects."""

    job: Job
    agent: nn.Module
    optimizations: Mapping[str, Optimization]
    ranks: Ranks
    stop: Stop
    chunk_steps: int
    tuner: ThreadTuner
    graphs: StepGraphs


class RankContext:
    """A context serves one update on one rank. `UpdateContext` documents its methods."""

    def __init__(
        self,
        parts: RankParts,
        batch: Trajectories,
        steps: int,
        updates: int,
        seed: int,
    ) -> None:
        """Takes the run's step count, this policy's update count, and a seed that ranks share."""
        self.updates = updates
        self.chunk_steps = parts.chunk_steps
        self._parts = parts
        self._ranks = parts.ranks
        self._steps_trained = steps
        self._real = batch.real
        self._batch = batch
        self._generator = torch.Generator(batch.rewards.device).manual_seed(seed)
        self._results: defaultdict[tuple[str, tuple[str, ...]], list[Tensor]] = defaultdict(list)
        """Each step's outcome and means are kept under its optimiser and the names of its terms."""

    def check_stop(self) -> None:
        self._parts.stop.check()

    def value_of(self, schedule: Schedule) -> float:
        return schedule.at(self._steps_trained, self._parts.job.horizon or 1)

    def minibatches(self, whole_trajectories: bool = False) -> Iterator[Steps]:
        for _ in range(self._parts.job.algorithm.epochs):
            yield from self.epoch(self._batch, whole_trajectories)

    def epoch(self, batch: Trajectories, whole_trajectories: bool = False) -> Iterator[Steps]:
        job = self._parts.job
        is_recurrent = job.spec.network.state_size > 0
        keeps_whole = whole_trajectories or job.algorithm.whole_trajectories or is_recurrent
        split = split_by_trajectory if keeps_whole else split_by_step
        return iter(split(batch.place, job.algorithm.minibatches, self._generator))

    def standardize(self, values: Tensor, floor: float = 0.0) -> Tensor:
        wide = values.detach().to(widest_float(values.device))
        sums = torch.stack((wide.new_full((), wide.numel()), wide.sum(), wide.square().sum()))
        self._ranks.all_reduce(sums)
        mean = sums[1] / sums[0]
        std = (sums[2] / sums[0] - mean.square()).clamp(min=floor**2).sqrt()
        return (values - mean.float()) / (std.float() + 1e-8)

    def importance_weights(self, batch: Trajectories, exponent: float) -> Tensor:
        local_least = math.inf if self._ranks.is_idle else batch.least_frequency
        least = min(self._ranks.all_gather(local_least))
        frequencies = batch.fields.get("frequency", batch.rewards.new_full((1, 1), least))
        weights: Tensor = (least / frequencies) ** exponent
        return weights.float().expand_as(batch.rewards)

    def step(
        self,
        optimizer: str,
        loss: Loss,
        steps: Steps,
        veto: Callable[[Tensors], Tensor] | None = None,
    ) -> None:
        if not (optimization := self._parts.optimizations.get(optimizer)):
            hint = suggest(optimizer, self._parts.optimizations)
            raise ConfigError(f"The agent has no optimiser named {optimizer!r}. {hint}")
        self.check_stop()
        step = functools.partial(self._step, optimization, loss, veto)
        names, values = self._parts.graphs.take((optimizer, loss, veto), step, steps)
        self._results[optimizer, names].append(values)

    def _step(
        self,
        optimization: Optimization,
        loss: Loss,
        veto: Callable[[Tensors], Tensor] | None,
        steps: Steps,
    ) -> Outcome:
        names, sums = self._accumulate_gradient(optimization, loss, steps)
        means, norm = optimization.combine(sums)
        is_finite = norm < math.inf  # which is false for NaN too
        is_taken = is_valid = is_finite & (means[0] > 0)
        if veto:
            is_taken = is_valid & ~veto(dict(zip(names, means[1:], strict=True)))
        optimization.step(skip=~is_taken)
        outcome = torch.stack((is_taken, ~is_finite))
        measured = torch.cat((means, norm[None])).where(is_valid, 0)
        return Outcome(names, torch.cat((outcome, measured)))

    def _accumulate_gradient(
        self, optimization: Optimization, loss: Loss, steps: Steps
    ) -> tuple[tuple[str, ...], Tensor]:
        """Accumulates the gradient over chunks, and returns the terms' names and their sums.

        The sums begin with the number of steps that counted.
        """
        is_empty = self._ranks.is_idle or not len(steps.rows)
        if is_empty:  # this rank must still learn the names, and add zeros under them
            steps = whole_trajectory_steps(steps.rows.new_zeros(1), steps.times.shape[1])
        optimization.begin()
        chunk_sums = []
        for chunk in steps.chunks(self.chunk_steps):
            self.check_stop()
            working = self._parts.tuner.working(chunk.times.numel())
            with evaluating(self._parts.agent) if is_empty else working:
                terms = self._real_terms(loss(chunk), chunk)
                if not is_empty:
                    optimization.add_gradient(terms["loss"].sum(dtype=torch.float32))
            chunk_sums.append(self._sum_terms(terms, chunk))
        sums = functools.reduce(torch.add, chunk_sums)
        return tuple(terms), sums.zero_() if is_empty else sums

    def _real_terms(self, terms: Tensors, steps: Steps) -> Tensors:
        """Returns the terms as (n, length), with zeros for a dataset's padding."""
        if not isinstance(terms, Mapping) or "loss" not in terms:
            raise ConfigError("A loss function must return a dict with a 'loss' among its terms.")
        terms = {name: _per_step(name, values, steps) for name, values in terms.items()}
        if self._real is None:
            return terms
        real = self._real[steps]
        return {name: values.where(real, 0) for name, values in terms.items()}

    @torch.no_grad()
    def _sum_terms(self, terms: Tensors, steps: Steps) -> Tensor:
        """Returns the number of steps that count, followed by each term's sum."""
        if self._real is None:
            count = terms["loss"].new_full((), steps.times.numel(), dtype=torch.float32)
        else:
            count = self._real[steps].sum(dtype=torch.float32)
        return torch.stack((count, *(each.sum(dtype=torch.float32) for each in terms.values())))

    def metrics(self) -> dict[str, float]:
        """Returns the means of the loss terms. Reading them waits for the device.

        With several optimisers, `loss` and `gradient_norm` are named `NAME/OPTIMISER`. The counts
        of steps appear both under such names and as totals.
        """
        metrics = {"optimizer_steps": 0.0, "skipped_steps": 0.0}
        are_several = len(self._parts.optimizations) > 1
        for (optimizer, names), results in self._results.items():
            suffix = f"/{optimizer}" if are_several else ""
            taken, skipped, count, *totals = torch.stack(results).sum(0).tolist()
            for name, total in (("optimizer_steps", taken), ("skipped_steps", skipped)):
                for key in dict.fromkeys((name, name + suffix)):
                    metrics[key] = metrics.get(key, 0) + total
            for name, total in zip((*names, "gradient_norm"), totals, strict=True):
                if count:
                    is_per_optimizer = name in ("loss", "gradient_norm")
                    metrics[name + suffix if is_per_optimizer else name] = total / count
        return metrics


def _per_step(name: str, values: Tensor, steps: Steps) -> Tensor:
    """Returns a loss term as (n, length). It may also come flattened, or already averaged."""
    shape = steps.times.shape
    if values.shape == shape:
        return values
    if values.ndim == 0:
        return values.expand(shape)
    if values.numel() == shape.numel():
        return values.reshape(shape)
    if values.numel() > shape.numel() and values.shape[:2] != shape:
        raise ConfigError(
            f"The term {name!r} must have an entry for each step, but is {tuple(values.shape)} "
            f"for {shape.numel()} steps. Look for an (N, 1) tensor that met an (N,) one."
        )
    return values


def split_by_trajectory(layout: BatchSlice, count: int, generator: torch.Generator) -> list[Steps]:
    """Splits a rank's batch into `count` minibatches of whole trajectories.

    Each minibatch gets a random one of every `count` consecutive trajectories.
    """
    device = generator.device
    groups = layout.size // count
    draws = torch.rand(layout.total, generator=generator, device=device)
    draws = draws[layout.offset : layout.offset + groups * count].view(groups, count)
    rows = torch.arange(layout.size, device=device)
    parts = list((draws.argsort(1) + rows[: groups * count : count, None]).unbind(1))
    for row in range(groups * count, layout.size):  # leftovers rotate across minibatches and ranks
        turn = (layout.offset + row) % count
        parts[turn] = torch.cat((parts[turn], rows[row : row + 1]))
    return [whole_trajectory_steps(part, layout.length) for part in parts]


def split_by_step(layout: BatchSlice, count: int, generator: torch.Generator) -> list[Steps]:
    """Splits a rank's batch into `count` minibatches, with equal random parts of each trajectory.

    All ranks draw random numbers for the whole batch. So if `count` divides a trajectory's length,
    the minibatches are the same with any number of ranks.
    """
    device = generator.device
    length = layout.length
    # Each trajectory gets a rotation of one shuffle: a shuffle for each would be a costly sort.
    shuffle = torch.randperm(length, generator=generator, device=device)
    draws = torch.rand(layout.total, 2, generator=generator, device=device)
    draws = draws[layout.offset : layout.offset + layout.size]
    times = shuffle.repeat(2).unfold(0, length, 1)[(draws[:, 1] * length).long()]
    if length % count == 0:  # steps are read much faster if a trajectory's own come together
        rows = torch.arange(layout.size, device=device).repeat_interleave(length // count)
        return [Steps(rows[:, None], part.reshape(-1, 1)) for part in times.chunk(count, 1)]
    order = draws[:, 0].argsort()
    rows = order.repeat(length)[:, None]
    parts = zip(
        rows.tensor_split(count), times[order].T.reshape(-1, 1).tensor_split(count), strict=True
    )
    return [Steps(*part) for part in parts]

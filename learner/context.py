"""The context of one update: the learner's side of `agents.agent.UpdateContext`."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..agents.agent import Loss
from ..agents.config import Schedule
from ..agents.trajectories import BatchSlice, Steps, Trajectories, whole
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
    """What all of a rank's updates have in common."""

    job: Job
    agent: nn.Module
    optimizations: Mapping[str, Optimization]
    ranks: Ranks
    stop: Stop
    chunk_steps: int
    tuner: ThreadTuner
    graphs: StepGraphs


class RankContext:
    def __init__(
        self,
        parts: RankParts,
        batch: Trajectories,
        steps: int,
        updates: int,
        seed: int,
    ) -> None:
        """`steps` are the run's, `updates` this policy's, and `seed` is the same on all ranks."""
        self.updates = updates
        self.chunk_steps = parts.chunk_steps
        self._parts = parts
        self._ranks = parts.ranks
        self._steps_trained = steps
        self._real = batch.real
        self._batch = batch
        self._generator = torch.Generator(batch.rewards.device).manual_seed(seed)
        self._results: defaultdict[tuple[str, tuple[str, ...]], list[Tensor]] = defaultdict(list)
        """Each step's outcome and means, by its optimiser and the names of its terms."""

    def check_stop(self) -> None:
        self._parts.stop.check()

    def value_of(self, schedule: Schedule) -> float:
        return schedule.at(self._steps_trained, self._parts.job.horizon or 1)

    def minibatches(self, whole_trajectories: bool = False) -> Iterator[Steps]:
        for _ in range(self._parts.job.algorithm.epochs):
            yield from self.epoch(self._batch, whole_trajectories)

    def epoch(self, batch: Trajectories, whole_trajectories: bool = False) -> Iterator[Steps]:
        job = self._parts.job
        in_order = whole_trajectories or job.algorithm.whole_trajectories
        in_order = in_order or job.spec.network.state_size > 0
        cut = of_trajectories if in_order else of_steps
        return iter(cut(batch.place, job.algorithm.minibatches, self._generator))

    def standardize(self, values: Tensor, floor: float = 0.0) -> Tensor:
        exact = values.detach().to(widest_float(values.device))
        sums = torch.stack((exact.new_full((), exact.numel()), exact.sum(), exact.square().sum()))
        self._ranks.all_reduce(sums)
        mean = sums[1] / sums[0]
        deviation = (sums[2] / sums[0] - mean.square()).clamp(min=floor**2).sqrt()
        return (values - mean.float()) / (deviation.float() + 1e-8)

    def importance_weights(self, batch: Trajectories, exponent: float) -> Tensor:
        mine = math.inf if self._ranks.is_idle else batch.least_frequency
        least = min(self._ranks.all_gather(mine))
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
        names, sums = self._differentiate(optimization, loss, steps)
        means, norm = optimization.combine(sums)
        is_finite = norm.isfinite()
        counts = is_finite & (means[0] > 0)
        is_taken = counts & ~veto(dict(zip(names, means[1:], strict=True))) if veto else counts
        optimization.step(skip=~is_taken)
        outcome = torch.stack((is_taken, ~is_finite))
        measured = torch.cat((means, norm[None])).where(counts, 0)
        return Outcome(names, torch.cat((outcome, measured)))

    def _differentiate(
        self, optimization: Optimization, loss: Loss, steps: Steps
    ) -> tuple[tuple[str, ...], Tensor]:
        """The names of the loss's terms; and how many steps counted, then each term's sum."""
        is_empty = self._ranks.is_idle or not len(steps.rows)
        if is_empty:  # this rank must still learn the names, and add zeros under them
            steps = whole(steps.rows.new_zeros(1), steps.times.shape[1])
        optimization.begin()
        chunk_sums = []
        for chunk in steps.chunks(self.chunk_steps):
            self.check_stop()
            working = self._parts.tuner.working(chunk.times.numel())
            with evaluating(self._parts.agent) if is_empty else working:
                count, terms = self._sum_up(loss(chunk), chunk)
                if not is_empty:
                    optimization.add_gradient(terms["loss"])
            chunk_sums.append(torch.stack((count, *terms.values())).detach())
        sums = torch.stack(chunk_sums).sum(0)
        return tuple(terms), sums.zero_() if is_empty else sums

    def _sum_up(self, terms: Tensors, steps: Steps) -> tuple[Tensor, Tensors]:
        if not isinstance(terms, Mapping) or "loss" not in terms:
            raise ConfigError("A loss function must return a dict with a 'loss' among its terms.")
        terms = {name: _by_step(name, values, steps) for name, values in terms.items()}
        count = terms["loss"].new_full((), steps.times.numel(), dtype=torch.float32)
        if self._real is not None:
            real = self._real[steps]
            count = real.sum().float()
            terms = {name: values.where(real, 0) for name, values in terms.items()}
        return count, {name: values.sum().float() for name, values in terms.items()}

    def metrics(self) -> dict[str, float]:
        """The means of the loss terms. Reading them waits for the device.

        With several optimisers, what each has of its own also stands as `NAME/OPTIMISER`.
        """
        metrics = {"optimizer_steps": 0.0, "skipped_steps": 0.0}
        are_several = len(self._parts.optimizations) > 1
        for (optimizer, names), results in self._results.items():
            suffix = f"/{optimizer}" if are_several else ""
            taken, skipped, count, *totals = torch.stack(results).sum(0).tolist()
            for name, total in (("optimizer_steps", taken), ("skipped_steps", skipped)):
                for key in {name, name + suffix}:
                    metrics[key] = metrics.get(key, 0) + total
            for name, total in zip((*names, "gradient_norm"), totals, strict=True):
                if count:
                    is_own = name in ("loss", "gradient_norm")
                    metrics[name + suffix if is_own else name] = total / count
        return metrics


def _by_step(name: str, values: Tensor, steps: Steps) -> Tensor:
    """As (n, length), whether it came so, flat as transitions give it, or already averaged."""
    shape = steps.times.shape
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
    """Each trajectory gives every minibatch an equal, random part of its steps.

    All ranks draw for the whole batch, so where the minibatches divide a trajectory evenly,
    they are the same with any number of ranks.
    """
    device = generator.device
    draws = torch.rand(layout.total, layout.length + 1, generator=generator, device=device)
    draws = draws[layout.offset : layout.offset + layout.size]
    order = draws[:, 0].argsort()
    times = draws[order, 1:].argsort(1).T.reshape(-1, 1)
    rows = order.repeat(layout.length)[:, None]
    parts = zip(rows.tensor_split(count), times.tensor_split(count), strict=True)
    return [Steps(*part) for part in parts]

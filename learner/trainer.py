"""What an algorithm works with. It hides ranks, devices, chunking and the guards on a step."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..agents.actor_critic import Network
from ..agents.dqn.action_values import ActionValues
from ..agents.prediction import Frozen, Prediction, Predictor
from ..agents.trajectories import Steps, Trajectories, whole
from ..experiment.job import ONLY_FOR, AlgorithmConfig
from ..nets.inputs import Tensors
from . import minibatches
from .distributed.ranks import Ranks
from .minibatches import BatchSlice
from .optimizer import Optimizer

Loss = Callable[[Steps], Tensors]


class Position(NamedTuple):
    """How far the run has come."""

    updates: int
    steps: int
    horizon: int


class Trainer:
    """Every rank must make the same calls to `fit`, `standardize` and `importance_weights`."""

    def __init__(
        self,
        network: Network,
        config: AlgorithmConfig,
        ranks: Ranks,
        chunk: int,
        predictor: Predictor,
    ) -> None:
        self.config = config
        self.entropy_weight = 0.0
        """Where its schedule stands."""
        self.updates = 0
        """Before this one."""
        self._predictors = [predictor]
        self._network, self._ranks, self._chunk, self._predictor = network, ranks, chunk, predictor
        self._generator = torch.Generator(network.device)
        self._optimizer: Optimizer

    def predict(self, batch: Trajectories, steps: Steps, bootstrap: bool = False) -> Prediction:
        """`bootstrap` asks for `next_values`, and needs whole trajectories."""
        return self._predictor.predict(batch, steps, bootstrap)

    def review(self, batch: Trajectories) -> Prediction:
        """The prediction for every step, as (B, T), with `next_values` and no gradient."""
        chunks = self._chunks(batch._everything())
        with self._predictor.as_actors_do():
            parts = [self.predict(batch, part, bootstrap=True) for part in chunks]
        log_probs, entropies, values, following = zip(*parts, strict=True)
        joined = {name: torch.cat([part[name] for part in entropies]) for name in entropies[0]}
        return Prediction(torch.cat(log_probs), joined, torch.cat(values), torch.cat(following))

    def action_values(
        self, batch: Trajectories, steps: Steps, frozen: Frozen | None = None
    ) -> tuple[ActionValues, ActionValues]:
        """At each step of whole trajectories, and with no gradient at what follows each."""
        return (frozen or self)._predictor.action_values(batch, steps)

    def freeze(self) -> Frozen:
        """A copy of the network. As an attribute of the algorithm, it is checkpointed."""
        frozen = Frozen(self._predictor)
        self._predictors.append(frozen._predictor)
        return frozen

    def importance_weights(self, batch: Trajectories) -> Tensor:
        """(B, T). They undo prioritized sampling, and the largest over all ranks is 1."""
        rarest = min(self._ranks.all_gather(math.inf if self._ranks.is_idle else batch._rarest))
        frequencies = batch._fields.get("frequency", batch.rewards.new_full((1, 1), rarest))
        weights: Tensor = (rarest / frequencies) ** self._importance_exponent
        return weights.float().expand_as(batch.rewards)

    def standardize(self, values: Tensor) -> Tensor:
        """To a mean of 0 and a deviation of 1 over all ranks."""
        exact = values.detach().double()
        sums = torch.stack((exact.new_full((), exact.numel()), exact.sum(), exact.square().sum()))
        self._ranks.all_reduce(sums)
        mean = sums[1] / sums[0]
        deviation = (sums[2] / sums[0] - mean.square()).clamp(min=0).sqrt()
        return (values - mean.float()) / (deviation.float() + 1e-8)

    def fit(self, loss: Loss, whole_trajectories: bool = False) -> None:
        """Takes an optimiser step on each minibatch of each epoch.

        `loss` returns named tensors with an entry for each step that it is given. The mean of
        `loss` is minimised, the mean of `kl` is held to `max_kl`, and all means are logged.
        """
        config = self.config
        in_order = whole_trajectories or self._network.memory is not None
        cut = minibatches.of_trajectories if in_order else minibatches.of_steps
        gone_too_far = torch.zeros((), dtype=torch.bool, device=self._network.device)
        for _ in range(config.epochs):
            for steps in cut(self._layout, config.minibatches, self._generator):
                gone_too_far = self._step(loss, steps, gone_too_far)
            if config.max_kl and gone_too_far.item():
                break

    def _chunks(self, steps: Steps) -> list[Steps]:
        count = math.ceil(len(steps.rows) / max(1, self._chunk // steps.times.shape[1]))
        parts = zip(steps.rows.tensor_split(count), steps.times.tensor_split(count), strict=True)
        return [Steps(*part) for part in parts]

    def _step(self, loss: Loss, steps: Steps, gone_too_far: Tensor) -> Tensor:
        optimizer, is_empty = self._optimizer, self._ranks.is_idle or not len(steps.rows)
        if is_empty:  # this rank must still learn the names, and add zeros under them
            steps = whole(steps.rows.new_zeros(1), steps.times.shape[1])
        optimizer.gradient.zero_()
        chunk_sums = []
        for part in self._chunks(steps):
            with self._predictor.as_actors_do() if is_empty else contextlib.nullcontext():
                count, terms = self._sum_up(loss(part), part)
            if not is_empty:
                terms["loss"].backward()  # type: ignore[no-untyped-call]
            chunk_sums.append(torch.stack((count, *terms.values())).detach())
        sums = torch.stack(chunk_sums).sum(0)
        means, norm = optimizer.combine(sums.zero_() if is_empty else sums)
        if self.config.max_kl and "kl" in terms:
            gone_too_far = gone_too_far | (means[1 + list(terms).index("kl")] > self.config.max_kl)
        is_finite, has_data = norm.isfinite(), means[0] > 0
        skip = ~(is_finite & has_data) | gone_too_far
        optimizer.step(self._learning_rate, skip)
        counted = torch.cat((means, norm[None])).where(is_finite & has_data, 0)
        self._records.append(((*terms, "gradient_norm"), counted))
        self._outcomes.append(torch.stack((~skip, ~is_finite)))
        return gone_too_far

    def _sum_up(self, terms: Tensors, steps: Steps) -> tuple[Tensor, Tensors]:
        count = terms["loss"].new_full((), steps.times.numel(), dtype=torch.float32)
        if self._real is not None:
            real = self._real[steps]
            count = real.sum().float()
            terms = {name: values.where(real, 0) for name, values in terms.items()}
        return count, {name: values.sum().float() for name, values in terms.items()}

    def _begin(
        self, batch: Trajectories, layout: BatchSlice, seed: int, position: Position
    ) -> None:
        config, (self.updates, steps, horizon) = self.config, position
        self._real, self._layout = batch.real, layout
        self._learning_rate = config.learning_rate.at(steps, horizon)
        self.entropy_weight = config.entropy_weight.at(steps, horizon)
        self._importance_exponent = config.importance_exponent.at(steps, horizon)
        self._generator.manual_seed(seed)
        for predictor in self._predictors:
            predictor.forget_batch()
        self._records: list[tuple[tuple[str, ...], Tensor]] = []
        self._outcomes: list[Tensor] = []

    def _end(self) -> dict[str, float]:
        """The update's metrics. This is where the host waits for the device."""
        metrics = {"optimizer_steps": 0.0, "skipped_steps": 0.0}
        if self._outcomes:
            metrics = dict(zip(metrics, torch.stack(self._outcomes).sum(0).tolist(), strict=True))
        for names in dict.fromkeys(names for names, _ in self._records):
            rows = [counted for these, counted in self._records if these == names]
            count, *totals = torch.stack(rows).sum(0).tolist()
            if count:
                metrics |= {name: total / count for name, total in zip(names, totals, strict=True)}
        metrics["learning_rate"] = self._learning_rate
        if self.config.kind in ONLY_FOR["entropy_weight"]:
            metrics["entropy_weight"] = self.entropy_weight
        return metrics

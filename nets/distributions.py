"""The distribution over actions, without the checks (and waits) of torch.distributions.

Every tensor may have any leading axes, and results have just those axes.
"""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .tensors import Tensors

_FORBIDDEN = -1e9
"""Finite, so that 0 x log 0 is 0."""
_HALF_LOG_TAU = 0.5 * math.log(math.tau)

Index = tuple[Tensor, ...]


class Categorical:
    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        self.logits = logits if mask is None else logits.where(mask, _FORBIDDEN)
        self._log_probs = self.logits.log_softmax(-1)

    def sample(self) -> Tensor:
        # The Gumbel trick. Unlike `multinomial`, it does not raise on a NaN observation.
        noise = torch.empty_like(self.logits).exponential_().clamp_(min=1e-30).log_()
        return (self.logits - noise).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_probs.gather(-1, actions[..., None])[..., 0]

    def entropy(self) -> Tensor:
        return -(self._log_probs.exp() * self._log_probs).sum(-1)

    def kl(self, other: Self) -> Tensor:
        log_ratios = self._log_probs - other.logits.log_softmax(-1)
        return (self._log_probs.exp() * log_ratios).sum(-1)

    def __getitem__(self, index: Index) -> "Categorical":
        return Categorical(self.logits[index], None)


class Bernoulli:
    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        self.logits = logits if mask is None else logits.where(mask, _FORBIDDEN)

    def sample(self) -> Tensor:
        return torch.rand_like(self.logits) < self.logits.sigmoid()

    def mode(self) -> Tensor:
        return self.logits > 0

    def log_prob(self, actions: Tensor) -> Tensor:
        return logsigmoid(self.logits.where(actions, -self.logits)).sum(-1)

    def entropy(self) -> Tensor:
        on, off = logsigmoid(self.logits), logsigmoid(-self.logits)
        return -(on.exp() * on + off.exp() * off).sum(-1)

    def kl(self, other: Self) -> Tensor:
        ours = logsigmoid(torch.stack((self.logits, -self.logits)))
        theirs = logsigmoid(torch.stack((other.logits, -other.logits)))
        return (ours.exp() * (ours - theirs)).sum((0, -1))

    def __getitem__(self, index: Index) -> "Bernoulli":
        return Bernoulli(self.logits[index], None)


class Gaussian:
    def __init__(self, mean: Tensor, log_deviation: Tensor) -> None:
        self.mean = mean
        self.log_deviation = log_deviation

    def sample(self) -> Tensor:
        return self.mode() + torch.randn_like(self.mean) * self.log_deviation.exp()

    def mode(self) -> Tensor:
        return self.mean.nan_to_num()  # a NaN observation must not come back as an action

    def log_prob(self, actions: Tensor) -> Tensor:
        distances = (actions - self.mean) / self.log_deviation.exp()
        return -(0.5 * distances.square() + self.log_deviation + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_deviation + 0.5 + _HALF_LOG_TAU).sum().expand(self.mean.shape[:-1])

    def kl(self, other: Self) -> Tensor:
        log_ratios = self.log_deviation - other.log_deviation
        distances = (self.mean - other.mean) / other.log_deviation.exp()
        return (0.5 * ((2 * log_ratios).expm1() + distances.square()) - log_ratios).sum(-1)

    def __getitem__(self, index: Index) -> "Gaussian":
        return Gaussian(self.mean[index], self.log_deviation)


class Distribution:
    """Independent heads, by name."""

    def __init__(self, heads: dict[str, Categorical | Bernoulli | Gaussian]) -> None:
        self.heads = heads

    def sample(self) -> Tensors:
        return {name: head.sample() for name, head in self.heads.items()}

    def mode(self) -> Tensors:
        return {name: head.mode() for name, head in self.heads.items()}

    def log_prob(self, actions: Tensors) -> Tensor:
        first, *others = (head.log_prob(actions[name]) for name, head in self.heads.items())
        return sum(others, first)

    def kl(self, other: Self) -> Tensor:
        """KL(self, other)."""
        first, *others = (h.kl(other.heads[k]) for k, h in self.heads.items())  # type: ignore[arg-type]
        return sum(others, first)

    def __getitem__(self, index: Index) -> "Distribution":
        """A part of it, along the leading axes."""
        return Distribution({name: head[index] for name, head in self.heads.items()})

    def entropies(self) -> Tensors:
        """`entropy`, and where there are several heads, `entropy/HEAD` for each."""
        each = {f"entropy/{name}": head.entropy() for name, head in self.heads.items()}
        first, *others = each.values()
        return {"entropy": sum(others, first), **(each if others else {})}

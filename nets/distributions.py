"""Action distributions.

They replace torch.distributions, whose argument checks make the host wait for the GPU. Tensors may
have any leading axes. Log-probabilities, entropies and divergences have exactly those axes.
"""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .tensors import Tensors

_MASKED_LOGIT = -1e9
"""A masked action's logit is finite, so that its p * log(p) is 0 and not NaN."""
_HALF_LOG_TAU = 0.5 * math.log(math.tau)

_Index = tuple[Tensor, ...]


class Categorical:
    """One choice among the last axis. Where `mask` is false, an action is never chosen."""

    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        self.logits = logits if mask is None else logits.where(mask, _MASKED_LOGIT)
        self._log_probs = self.logits.log_softmax(-1)

    def sample(self) -> Tensor:
        # Unlike `multinomial`, the Gumbel-max trick does not raise on a NaN observation.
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

    def __getitem__(self, index: _Index) -> "Categorical":
        return Categorical(self.logits[index], None)


class Bernoulli:
    """Independent bits along the last axis. Where `mask` is false, a bit is always 0."""

    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        self.logits = logits if mask is None else logits.where(mask, _MASKED_LOGIT)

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

    def __getitem__(self, index: _Index) -> "Bernoulli":
        return Bernoulli(self.logits[index], None)


class Gaussian:
    """A diagonal Gaussian. `log_std` is (size,), and so does not depend on the observation."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self) -> Tensor:
        return self.mode() + torch.randn_like(self.mean) * self.log_std.exp()

    def mode(self) -> Tensor:
        return self.mean.nan_to_num()  # a NaN observation must not give a NaN action

    def log_prob(self, actions: Tensor) -> Tensor:
        z_scores = (actions - self.mean) / self.log_std.exp()
        return -(0.5 * z_scores.square() + self.log_std + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _HALF_LOG_TAU).sum().expand(self.mean.shape[:-1])

    def kl(self, other: Self) -> Tensor:
        log_ratios = self.log_std - other.log_std
        z_scores = (self.mean - other.mean) / other.log_std.exp()
        return (0.5 * ((2 * log_ratios).expm1() + z_scores.square()) - log_ratios).sum(-1)

    def __getitem__(self, index: _Index) -> "Gaussian":
        return Gaussian(self.mean[index], self.log_std)


class Distribution:
    """The joint distribution of independent action heads, which are keyed by name."""

    def __init__(self, heads: dict[str, Categorical | Bernoulli | Gaussian]) -> None:
        self.heads = heads

    def sample(self) -> Tensors:
        return {name: head.sample() for name, head in self.heads.items()}

    def mode(self) -> Tensors:
        return {name: head.mode() for name, head in self.heads.items()}

    def log_prob(self, actions: Tensors) -> Tensor:
        first, *others = (head.log_prob(actions[name]) for name, head in self.heads.items())
        return sum(others, first)

    def entropies(self) -> Tensors:
        """Returns the total as `entropy` and, with several heads, each as `entropy/HEAD`."""
        each = {f"entropy/{name}": head.entropy() for name, head in self.heads.items()}
        first, *others = each.values()
        return {"entropy": sum(others, first), **(each if others else {})}

    def kl(self, other: Self) -> Tensor:
        """Returns KL(self || other), summed over the heads."""
        first, *others = (h.kl(other.heads[k]) for k, h in self.heads.items())  # type: ignore[arg-type]
        return sum(others, first)

    def __getitem__(self, index: _Index) -> "Distribution":
        """Returns the distribution at `index` of the leading axes."""
        return Distribution({name: head[index] for name, head in self.heads.items()})

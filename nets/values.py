"""A critic gives a value either as one number or as a distribution over fixed atoms.

The two classes for these have the same methods, so that an agent can be written once for both.
"""

import torch
from torch import Tensor, nn

from .tensors import Tensors

_LARGEST_ATOM = 5.0
_LARGEST_RETURN = 4.0
"""Rewards are scaled so that the largest return so far is this, which leaves room to improve."""
_INITIAL_STD = 0.5
_LEAST_INITIAL_LOGIT = -6.0
_RECORDED_HORIZON = 100.0
"""The field `discounted_return` has a discount of at most 0.99, and so sums this many steps."""
_LONGEST_HORIZON = 1e4


class ScalarValues(nn.Module):
    """A critic with these values outputs the expected return, and learns by the squared error."""

    size = 1

    def scale_rewards(self, fields: Tensors, rewards: Tensor) -> Tensor:
        """Returns `rewards` as they are, since a number can take any value."""
        return rewards

    def unscale(self, values: Tensor) -> Tensor:
        return values

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def backup(self, next_outputs: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        """Returns the target reward + discount * next value, (N, 1)."""
        return torch.addcmul(rewards[:, None], discounts[:, None], next_outputs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns half the squared error, (..., N), of outputs (..., N, 1)."""
        return 0.5 * (outputs - targets).squeeze(-1).square()


class CategoricalValues(nn.Module):
    """A critic with these values outputs the logits of a distribution of the return.

    The distribution is over `size` evenly spaced atoms from -5 to 5, and is learnt by cross-entropy
    (Bellemare et al., 2017). Rewards must go through `scale_rewards`, so that returns fit.
    """

    atoms: Tensor
    largest_return: Tensor
    counts: Tensor
    scale: Tensor

    def __init__(self, gamma: float, size: int = 101) -> None:
        super().__init__()
        self.size = size
        self._gamma = gamma
        atoms = torch.linspace(-_LARGEST_ATOM, _LARGEST_ATOM, size)
        self.register_buffer("atoms", atoms, persistent=False)
        self.register_buffer("largest_return", torch.tensor(1e-20))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64))  # terminal steps, all
        self.register_buffer("scale", torch.tensor(1.0))

    def initial_logits(self) -> Tensor:
        """Returns the bias with which a critic's output layer should start: a peak around 0.

        A backup narrows a distribution only by the discount, so a flat one would last for long.
        """
        return (-0.5 * (self.atoms / _INITIAL_STD).square()).clamp(min=_LEAST_INITIAL_LOGIT)

    @property
    def has_seen_termination(self) -> Tensor:
        """Returns whether any batch that `scale_rewards` was given had a terminal step."""
        return self.counts[0] > 0

    def scale_rewards(self, fields: Tensors, rewards: Tensor) -> Tensor:
        """Updates the scale from a batch's `fields`, and returns its rewards in the atoms' units.

        The scale follows the largest return, and not the returns' standard deviation, which bounds
        nothing when rewards are steady. `rewards` is ignored, as it may have been scaled already.
        """
        seen = torch.maximum(fields["discounted_return"].abs().max(), fields["reward"].abs().max())
        self.largest_return.clamp_(min=seen)
        self.counts[0].add_(fields["terminated"].sum())
        self.counts[1].add_(rewards.numel())
        horizon = (1 - self._gamma * (1 - self.counts[0] / self.counts[1])).reciprocal()
        unrecorded = horizon.clamp(_RECORDED_HORIZON, _LONGEST_HORIZON) / _RECORDED_HORIZON
        self.scale.copy_(_LARGEST_RETURN / (self.largest_return * unrecorded))
        return fields["reward"] * self.scale

    def unscale(self, values: Tensor) -> Tensor:
        """Converts values from the atoms' units to the task's."""
        return values / self.scale

    def mean(self, outputs: Tensor) -> Tensor:
        """Returns the expected returns, (...), of logits (..., size)."""
        return outputs.softmax(-1) @ self.atoms

    def backup(self, next_outputs: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        """Returns the distribution of reward + discount * next return, (N, size).

        Each moved atom's probability is split between its two neighbours, which keeps the mean
        unless the atom has left the range.

        Args:
            next_outputs: (N, size), the logits of the next return.
            rewards: (N,), scaled.
            discounts: (N,), which are 0 where the episode has terminated.
        """
        last = self.size - 1
        moved = torch.addcmul(rewards[:, None] + _LARGEST_ATOM, discounts[:, None], self.atoms)
        positions = moved.mul_(last / (2 * _LARGEST_ATOM)).clamp_(0, last)
        below = positions.nan_to_num().clamp_(max=last - 1).long()  # NaN is no valid index
        probabilities = next_outputs.softmax(-1)
        upper_shares = probabilities * (positions - below)
        targets = torch.zeros_like(positions).scatter_add_(1, below, probabilities - upper_shares)
        return targets.scatter_add_(1, below + 1, upper_shares)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the cross-entropy, (..., N), of logits (..., N, size) against `targets`."""
        return -(outputs.log_softmax(-1) * targets).sum(-1)

"""Duelling action values (Wang et al., 2016). Tensors may have any leading axes."""

import torch
from torch import Tensor

from ...core.spaces import mask_name
from ...nets.distributions import Categorical, Distribution
from ...nets.tensors import Tensors


class ActionValues:
    """The state's value, plus each head's advantage less its mean over all choices."""

    def __init__(self, values: Tensor, advantages: Tensors, masks: Tensors) -> None:
        self._values = values
        self._advantages = {name: a - a.mean(-1, keepdim=True) for name, a in advantages.items()}
        self._masks = {name: masks.get(mask_name(name)) for name in advantages}

    def of(self, actions: Tensors) -> Tensor:
        parts = (a.gather(-1, actions[name][..., None]) for name, a in self._advantages.items())
        return sum((part[..., 0] for part in parts), self._values)

    def best(self) -> Tensors:
        """By head, among the choices that its mask allows."""
        return {
            name: Categorical(a, self._masks[name]).mode() for name, a in self._advantages.items()
        }

    def exploring(self, epsilons: Tensor) -> Distribution:
        """Each head takes its best choice, or with a chance of epsilon any that is allowed."""
        heads = {}
        epsilons = epsilons[..., None]
        for name, best in self.best().items():
            anything = Categorical(torch.zeros_like(self._advantages[name]), self._masks[name])
            chances = epsilons * anything.logits.softmax(-1)
            heads[name] = Categorical(
                chances.scatter_add(-1, best[..., None], 1 - epsilons).log(), None
            )
        return Distribution(dict(heads))

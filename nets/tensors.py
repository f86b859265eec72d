"""Named tensors, and the check on shapes with which each loss begins."""

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def check_same_shape(**tensors: Tensor) -> None:
    """Raises unless all have one shape.

    Broadcasting would turn a stray axis into a wrong loss, with no error.
    """
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have one shape: {found}.")


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor's view as pairs of floats, or any other as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor

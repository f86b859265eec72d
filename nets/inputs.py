"""Turns observations, as they are stored, into what an encoder takes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from ..core.spaces import Spaces
from .normalization import RunningMeanVariance

Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


class Inputs(nn.Module):
    """Images become (N, channels, height, width) in [0, 1], and all else (N, size) floats."""

    def __init__(
        self, spaces: Spaces, frames: int, normalize: bool, visible: Callable[[int], int]
    ) -> None:
        """`visible` says how much of an image's side the encoder reads. The rest is cut off."""
        super().__init__()
        self._visible = visible
        self.parts = {
            name: part.stacked(frames)
            for name, part in spaces.observations.items()
            if part.kind != "mask"
        }
        self.moments = {
            name: RunningMeanVariance(part.shape)
            for name, part in self.parts.items()
            if normalize and part.kind == "vector"
        }
        self.normalizers = nn.ModuleList(self.moments.values())  # a ModuleDict takes no dots

    def example(self) -> Tensors:
        return {
            name: torch.zeros(2, *part.shape, dtype=getattr(torch, part.dtype))
            for name, part in self.parts.items()
        }

    def forward(self, observations: Tensors, pixel_type: torch.dtype = torch.float32) -> Tensors:
        inputs = {}
        for name, part in self.parts.items():
            values = observations[name]
            if part.kind == "image":
                values = values[:, : self._visible(part.shape[0]), : self._visible(part.shape[1])]
                # This only relabels axes: the memory stays channels-last.
                values = values.permute(0, 3, 1, 2).to(pixel_type).mul_(1 / 255)
            elif part.kind == "categories":
                columns = zip(values.unbind(1), part.sizes, strict=True)
                values = torch.cat([one_hot(column, size) for column, size in columns], 1).float()
            elif name in self.moments:
                values = self.moments[name].standardize(values)
            inputs[name] = values
        return inputs

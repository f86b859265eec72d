"""Turns stored observations into what an encoder takes, and keeps their running moments."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from ..core.spaces import Spaces
from .config import NetworkConfig
from .convolutions import visible_pixels
from .devices import uses_bf16
from .tensors import Tensors

_CLIP = 10.0

_BASE = 16


class RunningMeanVariance(nn.Module):
    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def sums(self, samples: Tensor) -> Tensor:
        """What `absorb` needs of (N, *shape) samples. Those of several ranks can be added."""
        offsets = samples.to(self.mean.dtype) - self.mean
        count = torch.full_like(self.mean, len(samples))
        return torch.stack((count, offsets.sum(0), offsets.square().sum(0)))

    def absorb(self, sums: Tensor) -> None:
        total = self.count + sums[0].max()
        shift = sums[1] / total
        self.variance.copy_((self.variance * self.count + sums[2]) / total - shift.square())
        self.variance.clamp_(min=0)
        self.mean += shift
        self.count.copy_(total)

    def scale(self, values: Tensor) -> Tensor:
        return (values * (self.variance + 1e-8).rsqrt()).clamp(-_CLIP, _CLIP).float()

    def standardize(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean)


class Inputs(nn.Module):
    """Images and grids become (N, channels, height, width) in [0, 1], and all else (N, size)."""

    def __init__(self, spaces: Spaces, frames: int, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.parts = {
            name: part.stacked(frames)
            for name, part in spaces.observations.items()
            if part.kind != "mask"
        }
        self.critic_only = config.critic_parts(spaces)
        self.moments = {
            name: RunningMeanVariance(part.shape)
            for name, part in self.parts.items()
            if config.normalize_observations and part.kind == "vector"
        }
        self.normalizers = nn.ModuleList(self.moments.values())  # a ModuleDict takes no dots

    def example(self, for_critic: bool = False) -> Tensors:
        """The inputs for two blank observations, in fp32 on the CPU."""
        blank = {
            name: torch.zeros(2, *part.shape, dtype=getattr(torch, part.dtype))
            for name, part in self.parts.items()
        }
        return {name: values.float() for name, values in self(blank, for_critic).items()}

    def forward(self, observations: Tensors, for_critic: bool = False) -> Tensors:
        """Only `for_critic` brings the parts in `network.critic_only`."""
        inputs = {}
        for name, part in self.parts.items():
            if name in self.critic_only and not for_critic:
                continue
            values = observations[name]
            if part.kind == "image":
                values = self._pixels(values, part.span)
            elif part.kind == "grid" and part.span:
                values = _planes(values, int(part.span[1] - part.span[0]) + 1)
            elif part.kind == "categories":
                columns = zip(values.unbind(1), part.sizes, strict=True)
                values = torch.cat([one_hot(column, size) for column, size in columns], 1).float()
            elif name in self.moments:
                values = self.moments[name].standardize(values)
            inputs[name] = values
        return inputs

    def of_policy(self, inputs: Tensors) -> Tensors:
        """What a policy may see of a critic's inputs."""
        return {name: values for name, values in inputs.items() if name not in self.critic_only}

    def _pixels(self, images: Tensor, span: tuple[float, float] | None) -> Tensor:
        height, width = (visible_pixels(self.config, side) for side in images.shape[1:3])
        dtype = torch.bfloat16 if uses_bf16(self.config, images.device) else torch.float32
        # This only relabels axes: the memory stays channels-last.
        images = images[:, :height, :width].permute(0, 3, 1, 2)
        if span:
            return ((images.float() - span[0]) / (span[1] - span[0])).to(dtype)
        return images.to(dtype).mul_(1 / 255)


def _planes(grid: Tensor, codes: int) -> Tensor:
    """One-hot planes, and each code as an amount too.

    Many codes are written as two digits, so that a byte takes 32 planes and not 256.
    """
    cells = grid[..., None]
    planes = [cells / max(1, codes - 1)]
    digits = torch.arange(min(codes, _BASE), dtype=grid.dtype, device=grid.device)
    if codes > 2:
        planes.append((cells % _BASE == digits).float())
    if codes > _BASE:
        planes.append((cells // _BASE == digits[: math.ceil(codes / _BASE)]).float())
    return torch.cat(planes, -1).flatten(3).permute(0, 3, 1, 2)

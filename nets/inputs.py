"""Converts stored observations to an encoder's inputs, and normalises them if asked to."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from ..core.spaces import Spaces
from .config import NetworkConfig
from .convolutions import visible_pixels
from .devices import uses_bf16
from .tensors import Tensors

CLIP = 10.0
_DIGIT_BASE = 16


class RunningMeanVariance(nn.Module):
    """The mean and variance of all samples so far, kept as buffers so that they are saved."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def sums(self, samples: Tensor) -> Tensor:
        """Returns the count, sum and sum of squares of (N, *shape) samples, centred on the mean.

        The results of several ranks can be added together before they go to `update_moments`.
        """
        offsets = samples.to(self.mean.dtype) - self.mean
        count = torch.full_like(self.mean, len(samples))
        return torch.stack((count, offsets.sum(0), offsets.square().sum(0)))

    def update_moments(self, sums: Tensor) -> None:
        """Updates the mean and variance with a result of `sums`."""
        total = self.count + sums[0].max()
        shift = sums[1] / total
        self.variance.copy_((self.variance * self.count + sums[2]) / total - shift.square())
        self.variance.clamp_(min=0)
        self.mean += shift
        self.count.copy_(total)

    def inverse_deviation(self) -> Tensor:
        return (self.variance + 1e-8).rsqrt()

    def scale(self, values: Tensor) -> Tensor:
        """Divides `values` by the standard deviation, and clips the result."""
        return (values * self.inverse_deviation()).clamp(-CLIP, CLIP).float()

    def standardize(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean)


class Inputs(nn.Module):
    """Converts observations to an encoder's inputs.

    Images and grids become (N, channels, height, width) in [0, 1]. All else becomes (N, size).
    """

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
        # The names contain dots, which a ModuleDict does not allow in its keys.
        self.normalizers = nn.ModuleList(self.moments.values())

    def forward(self, observations: Tensors, for_critic: bool = False) -> Tensors:
        """Returns the inputs. Those in `network.critic_only` are left out unless `for_critic`."""
        inputs = {}
        for name, part in self.parts.items():
            if name in self.critic_only and not for_critic:
                continue
            values = observations[name]
            if part.kind == "image":
                values = self._pixels(values, part.span)
            elif part.kind == "grid" and part.span:
                values = _grid_planes(values, int(part.span[1] - part.span[0]) + 1)
            elif part.kind == "categories":
                columns = zip(values.unbind(1), part.sizes, strict=True)
                values = torch.cat([one_hot(column, size) for column, size in columns], 1).float()
            elif name in self.moments:
                values = self.moments[name].standardize(values)
            inputs[name] = values
        return inputs

    def example(self, for_critic: bool = False) -> Tensors:
        """Returns the inputs for two all-zero observations, in fp32 on the CPU."""
        blank = {
            name: torch.zeros(2, *part.shape, dtype=getattr(torch, part.dtype))
            for name, part in self.parts.items()
        }
        return {name: values.float() for name, values in self(blank, for_critic).items()}

    def of_policy(self, inputs: Tensors) -> Tensors:
        """Returns a critic's inputs without those that the policy may not see."""
        return {name: values for name, values in inputs.items() if name not in self.critic_only}

    def _pixels(self, images: Tensor, span: tuple[float, float] | None) -> Tensor:
        height, width = (visible_pixels(self.config, side) for side in images.shape[1:3])
        dtype = torch.bfloat16 if uses_bf16(self.config, images.device) else torch.float32
        # Permuting copies nothing, so the layout stays channels-last.
        images = images[:, :height, :width].permute(0, 3, 1, 2)
        if span:
            return ((images.float() - span[0]) / (span[1] - span[0])).to(dtype)
        return images.to(dtype).mul_(1 / 255)


def _grid_planes(grid: Tensor, codes: int) -> Tensor:
    """Encodes a grid of integer codes as one plane of scaled values, plus one-hot planes.

    Two codes need no one-hot planes. More than 16 are one-hot encoded as two hex digits, so that a
    byte takes 32 planes and not 256.
    """
    cells = grid[..., None]
    planes = [cells / max(1, codes - 1)]
    digits = torch.arange(min(codes, _DIGIT_BASE), dtype=grid.dtype, device=grid.device)
    if codes > 2:
        planes.append((cells % _DIGIT_BASE == digits).float())
    if codes > _DIGIT_BASE:
        planes.append((cells // _DIGIT_BASE == digits[: math.ceil(codes / _DIGIT_BASE)]).float())
    return torch.cat(planes, -1).flatten(3).permute(0, 3, 1, 2)

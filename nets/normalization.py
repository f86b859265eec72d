"""A running mean and variance, kept as buffers so that they travel with a module's weights."""

import torch
from torch import Tensor, nn

_CLIP = 10.0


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

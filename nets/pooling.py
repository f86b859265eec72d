"""The IMPALA CNN's max pooling: 3 by 3, with a stride of 2."""

import torch
from torch import Tensor, nn


class Pool(nn.Module):
    """Max pooling that is faster where no gradient is needed.

    On a CPU, torch always finds each maximum's index too, which takes half of its time.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or not maps.is_cpu or maps.shape[2] % 2 or maps.shape[3] % 2:
            return nn.functional.max_pool2d(maps, 3, 2, 1)
        rows = torch.maximum(maps[:, :, 0::2], maps[:, :, 1::2])
        rows[:, :, 1:].clamp_min_(maps[:, :, 1:-1:2])
        pooled = torch.maximum(rows[..., 0::2], rows[..., 1::2])
        pooled[..., 1:].clamp_min_(rows[..., 1:-1:2])
        return pooled

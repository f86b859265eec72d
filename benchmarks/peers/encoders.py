"""Headrace's two CNNs in plain torch, for 64 by 64 frames, with the same initialisation.

The peers get them channels-last, as Headrace has them: on a CPU that is much faster.
"""

import math

import torch
from torch import nn


class _Residual(nn.Sequential):
    def __init__(self, channels):
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, maps):
        return super().forward(maps).add_(maps)


def _nature():
    for shape in ((3, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        yield from (nn.Conv2d(*shape), nn.ReLU(inplace=True))


def _impala():
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        yield from (nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1))
        yield from (_Residual(outputs), _Residual(outputs))
    yield nn.ReLU(inplace=True)


class Encoder(nn.Module):
    """From (N, 3, 64, 64) pixels between 0 and 1 to (N, `features`)."""

    def __init__(self, name):
        super().__init__()
        layers, flat, self.features = {
            "nature": (_nature, 64 * 4 * 4, 512),
            "impala": (_impala, 32 * 8 * 8, 256),
        }[name]
        self.convolutions, self.dense = nn.Sequential(*layers()), nn.Linear(flat, self.features)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.zeros_(layer.bias)
                if name == "nature":
                    nn.init.orthogonal_(layer.weight, math.sqrt(2))
                else:
                    nn.init.xavier_uniform_(layer.weight)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels):
        maps = self.convolutions(pixels.contiguous(memory_format=torch.channels_last))
        return self.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu_()

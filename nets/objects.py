"""The layers of the `attention` and `strips` CNNs, which find small objects and relate them.

Both networks take about a tenth of the IMPALA CNN's time.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d

from .layers import ContrastConv, orthogonal, unit_orthogonal


class ColourExtremes(nn.Module):
    """This layer gives the extremes of brightness and of each colour in each square of pixels.

    An object then looks the same wherever it lies in its square, and one pixel of it stands out
    against any duller background. In a stack of grey frames, a colour is a movement. The layer has
    no weights, so no gradient is computed at the image's full size.
    """

    _BRIGHTNESS_GAIN = 4.0
    _COLOUR_GAIN = 12.0
    _CENTRING = 0.9
    """This share of the whole image's mean is subtracted. The rest tells plain images apart."""

    directions: Tensor

    def __init__(self, channels: int, square: int) -> None:
        super().__init__()
        self.square = square
        colours = self._COLOUR_GAIN * (torch.eye(channels) - 1 / channels)
        if channels > 3:  # without the oldest, four frames give 8 outputs, at half the cost of 10
            colours = colours[1:]
        brightness = torch.full((1, channels), self._BRIGHTNESS_GAIN / channels)
        directions = torch.cat((colours, brightness, -colours, -brightness))
        self.register_buffer("directions", directions[..., None, None], persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        # Rows are pooled first, since `amax` is much quicker there than `max_pool2d`.
        rows = conv2d(pixels, self.directions).permute(0, 2, 3, 1)
        maxima = torch.unflatten(rows, 1, (-1, self.square)).amax(2)
        extremes = max_pool2d(maxima.permute(0, 3, 1, 2), (1, self.square))
        return extremes.sub(extremes.mean((2, 3), keepdim=True), alpha=self._CENTRING)


class ExtremesAndPatches(nn.Module):
    """This layer adds a patch embedding to an embedding of each square's colour extremes.

    The patch tells where in its square an object is, which is needed to aim or to judge a speed.
    """

    def __init__(self, channels: int, outputs: int, square: int) -> None:
        super().__init__()
        self.extremes = ColourExtremes(channels, square)
        self.embedding = unit_orthogonal(nn.Conv2d(len(self.extremes.directions), outputs, 1))
        self.patches = orthogonal(ContrastConv(channels, outputs, square, square), 0.5)

    def forward(self, pixels: Tensor) -> Tensor:
        maps: Tensor = self.embedding(self.extremes(pixels))
        return maps.add_(self.patches(pixels))


class StripPool(nn.Module):
    """This layer tells each cell what its own and the adjacent rows and columns hold.

    It is strip pooling (Hou et al., 2020), with maxima in place of means.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.rows = orthogonal(nn.Conv2d(channels, channels, (3, 1), padding=(1, 0)), 0.5)
        self.columns = orthogonal(nn.Conv2d(channels, channels, (1, 3), padding=(0, 1)), 0.5)

    def forward(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        with_rows: Tensor = maps + self.rows(max_pool2d(maps, (1, width)))
        return with_rows.add_(self.columns(max_pool2d(maps, (height, 1)))).relu_()


class ResidualConv(nn.Conv2d):
    """This layer adds a 3x3 convolution to its input, and applies ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps).add_(maps).relu_()


class AttentionPool(nn.Module):
    """This layer pools a feature map to one cell, by a softmax over the cells for each head.

    Each head gives the mean features of the cells that it attends to, and their mean position.
    """

    positions: Tensor

    def __init__(self, channels: int, height: int, width: int, heads: int) -> None:
        super().__init__()
        self.scores = unit_orthogonal(nn.Linear(channels, heads))
        axes = (torch.linspace(-1, 1, side) for side in (height, width))
        self.register_buffer("positions", torch.cartesian_prod(*axes), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.permute(0, 2, 3, 1).flatten(1, 2)
        weights = self.scores(cells).transpose(1, 2).softmax(2)
        return torch.cat((weights @ cells, weights @ self.positions), 2).flatten(1)[..., None, None]

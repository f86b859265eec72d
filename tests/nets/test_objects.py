"""The `attention` and `strips` CNNs, and their layers."""

import pytest
import torch

from headrace.nets.config import NetworkConfig
from headrace.nets.encoders import make_encoder
from headrace.nets.objects import AttentionPool, ColourExtremes, StripPool


def encoder_for(kind, shape):
    torch.manual_seed(0)
    (encoder,) = make_encoder(NetworkConfig(type=kind), {"image": torch.zeros(2, *shape)})
    return lambda pixels: encoder({"image": pixels})


def with_a_dot(row, column, shape=(3, 16, 16), channel=0):
    pixels = torch.full((1, *shape), 0.2)
    pixels[0, channel, row, column] = 1
    return pixels


def test_a_dot_looks_the_same_anywhere_in_its_square_and_moves_with_it():
    layer = ColourExtremes(3, 4)
    first = layer(with_a_dot(4, 4))
    torch.testing.assert_close(layer(with_a_dot(7, 6)), first)
    torch.testing.assert_close(layer(with_a_dot(5, 9)), first.roll(1, 3))
    reddest = first[0, 0]
    assert divmod(int(reddest.argmax()), 4) == (1, 1)


@pytest.mark.parametrize(
    "shape", [(3, 64, 64), (4, 84, 84), (1, 37, 39), (12, 210, 161), (2, 5, 9)]
)
@pytest.mark.parametrize("kind", ["attention", "strips"])
def test_a_dot_in_any_corner_and_channel_is_seen(kind, shape):
    encode = encoder_for(kind, shape)
    plain = encode(torch.full((1, *shape), 0.2))
    for row, column, channel in ((0, 0, 0), (-1, -1, 0), (0, -1, -1), (-1, 0, -1)):
        assert (encode(with_a_dot(row, column, shape, channel)) - plain).abs().max() > 1e-3


@pytest.mark.parametrize(("kind", "sees_it"), [("attention", False), ("strips", True)])
def test_only_strips_sees_a_move_within_a_square(kind, sees_it):
    encode = encoder_for(kind, shape := (4, 84, 84))
    change = encode(with_a_dot(40, 40, shape)) - encode(with_a_dot(41, 42, shape))
    assert (change.abs().max() > 1e-2) == sees_it


def test_images_of_one_colour_are_told_apart():
    colours = torch.tensor([[0, 0, 0], [1, 1, 1], [0.5, 0.5, 0.5], [1, 0, 0], [0, 1, 0]])
    extremes = ColourExtremes(3, 4)(colours[..., None, None].expand(-1, -1, 4, 4))
    assert torch.pdist(extremes.flatten(1)).min() > 0.1


def test_strip_pooling_reaches_along_the_adjacent_rows_and_columns_only():
    torch.manual_seed(0)
    maps = torch.zeros(1, 16, 9, 9)
    maps[0, :, 2, 6] = 1
    expected = torch.zeros(9, 9, dtype=torch.bool)
    expected[1:4] = expected[:, 5:8] = True
    assert torch.equal(StripPool(16)(maps)[0].sum(0) > 0, expected)


def test_a_head_gives_the_features_and_the_position_of_the_cell_that_it_attends_to():
    pool = AttentionPool(2, height=3, width=5, heads=1)
    pool.scores.weight.data = torch.tensor([[100.0, 0.0]])
    maps = torch.zeros(1, 2, 3, 5)
    maps[0, :, 2, 1] = torch.tensor([1.0, 7.0])
    torch.testing.assert_close(pool(maps).flatten(), torch.tensor([1, 7, 1, -0.5]))

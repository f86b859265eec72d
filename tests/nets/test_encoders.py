"""The built-in encoders."""

import gymnasium
import numpy as np
import pytest
import torch
from rollouts import (
    CPU,
    make_job,
)

from headrace.agents.factory import make_policy
from headrace.envs.describe import describe
from headrace.nets.config import NetworkConfig
from headrace.nets.convolutions import FastMaxPool
from headrace.nets.encoders import make_encoder
from headrace.nets.layers import ContrastConv


@pytest.mark.parametrize("size", [(2, 2), (8, 6), (7, 8), (1, 1)])
def test_pooling_is_the_same_with_and_without_gradients(size):
    maps = torch.randn(3, 4, *size, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.max_pool2d(maps, 3, 2, 1)
    assert torch.equal(FastMaxPool()(maps), expected)
    assert torch.equal(FastMaxPool()(maps.requires_grad_()), expected)


@pytest.mark.parametrize(("size", "read"), [((64, 64), (60, 60)), ((84, 43), (84, 36))])
def test_the_pixels_that_are_cut_off_for_the_nature_cnn_would_not_have_counted(size, read):
    spec = make_job("procgen:maze", "network={type: nature, precision: fp32}").spec
    images = gymnasium.spaces.Box(0, 255, (*size, 3), np.uint8)
    spaces = describe(images, gymnasium.spaces.Discrete(2), action_masks=False)
    network = make_policy(spec.model_copy(update={"spaces": spaces}), CPU)
    frames = {"observation": torch.randint(0, 256, (2, *size, 3), dtype=torch.uint8)}
    assert network.inputs(frames)["observation"].shape[2:] == read
    uncut = network.encoder({"observation": frames["observation"].permute(0, 3, 1, 2) / 255})
    torch.testing.assert_close(network.encode(frames).policy, uncut, atol=1e-5, rtol=0)


def test_the_impala_cnn_has_the_published_size():
    network = make_policy(make_job("procgen:starpilot", "network=impala").spec, CPU)
    stages = [(3, 16), (16, 32), (32, 32)]
    convolutions = sum((9 * i + 1) * o + 4 * (9 * o + 1) * o for i, o in stages)
    dense = (8 * 8 * 32 + 1) * 256 + (256 + 1) * (15 + 1)
    assert sum(p.numel() for p in network.parameters()) == convolutions + dense


def test_impoola_is_the_impala_trunk_averaged_and_normalised():
    policy = make_policy(make_job("procgen:starpilot", "network=impoola").spec, CPU)
    (encoder,), pixels = policy.encoder, torch.rand(2, 3, 64, 64)
    maps = encoder.convolutions(pixels)
    assert maps.shape == (2, 32, 8, 8)
    expected = encoder.dense(torch.nn.functional.layer_norm(maps.mean((2, 3)), (32,))).relu()
    assert expected.shape == (2, 256)
    torch.testing.assert_close(encoder({"observation": pixels}), expected)


@pytest.mark.parametrize("size", [(64, 64), (37, 39), (210, 160)])
def test_patches_see_every_pixel_and_end_with_few_cells(size):
    torch.manual_seed(0)
    pixels = torch.rand(8, 3, *size, requires_grad=True)
    (encoder,) = make_encoder(NetworkConfig(type="patches"), {"picture": pixels.detach()})
    encoder({"picture": pixels}).sum().backward()
    assert pixels.grad.abs().sum((0, 1)).min() > 0
    assert 9 <= encoder.dense.in_features / 32 <= 36


def test_the_contrast_convolution_is_a_plain_one_of_patches_with_more_contrast():
    torch.manual_seed(0)
    layer, patch = ContrastConv(3, 5, 4, 4), torch.rand(2, 3, 4, 4)
    grey = patch.mean(1, keepdim=True)
    coloured = grey + 3 * (patch - grey)
    even = coloured.mean((2, 3), keepdim=True)
    stretched = 2 * even + 4 * (coloured - even)
    expected = torch.nn.functional.conv2d(stretched, layer.weight, layer.bias)
    torch.testing.assert_close(layer(patch), expected)


def test_a_board_beside_a_picture_keeps_its_cells_and_a_large_grid_is_shrunk():
    example = {"picture": torch.zeros(2, 3, 64, 64), "board": torch.zeros(2, 4, 6, 7)}
    _, board = make_encoder(NetworkConfig(type="nature"), example)
    assert board.dense.in_features == 16 * 6 * 7
    large, _ = make_encoder(NetworkConfig(type="grid"), example)
    assert large.dense.in_features == 16 * 16 * 16

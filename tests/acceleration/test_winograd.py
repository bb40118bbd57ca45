import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rcmodel.acceleration import create_fast_copy, winograd
from rcmodel.acceleration.winograd import WinogradConv2d, enable_winograd_


@pytest.fixture(autouse=True)
def convert_small_layers(monkeypatch):
    monkeypatch.setattr(winograd, "MIN_CHANNELS_PER_THREAD", 0)
    monkeypatch.setattr(winograd, "MIN_TILE_COUNT", 1)
    monkeypatch.setattr(winograd, "CHUNK_TILE_COUNT", 10)


def test_output_matches_convolution_in_double_precision():
    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(*[st.integers(1, limit) for limit in (4, 20, 20, 11, 11)], st.booleans())
    def check_shape(image_count, input_count, output_count, height, width, has_bias):
        torch.manual_seed(0)
        module = nn.Conv2d(input_count, output_count, 3, padding=1, bias=has_bias)
        images = torch.randn(image_count, input_count, height, width)
        enable_winograd_(fast := create_fast_copy(module, images))
        fast.weight.fill_(torch.nan)  # so that the direct convolution cannot pass
        expected = module.double()(images.double()).detach()
        torch.testing.assert_close(fast(images).double(), expected, rtol=0, atol=2e-5)

    check_shape()


def test_other_geometries_and_gradients_use_the_direct_convolution():
    options = {}, {"stride": 2}, {"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}
    module = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1, **option) for option in options), nn.Conv2d(4, 4, 3))
    images = torch.rand(2, 4, 16, 16, requires_grad=True)
    enable_winograd_(fast := create_fast_copy(module, images))
    assert [isinstance(layer, WinogradConv2d) for layer in fast] == [True] + [False] * 5
    actual, expected = (torch.autograd.grad(model(images).sum(), images) for model in (fast, module))
    torch.testing.assert_close(actual, expected)

"""The guard's clean scan against reading the same tensors once, and the cost of its rarer calls."""

import pytest
import torch
import torchvision
from torch import nn

from rckernels.bits import BitSpace, random_bits
from rcmodel.faults.guard import WeightGuard


def create_filled_model(make, device):
    """Random weights, without the cost of the model's own initialisation."""
    with torch.device("meta"):
        model = make()
    model.to_empty(device=device).eval()
    for tensor in model.state_dict().values():
        tensor.uniform_() if tensor.is_floating_point() else tensor.zero_()
    return model


def create_4_gb_transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(2048, 16, 8192) for _ in range(20)))


MODELS = {"ResNet-50": torchvision.models.resnet50, "ViT-B/16": torchvision.models.vit_b_16}
GPU = "GPU, 4 GB transformer"


@pytest.fixture(scope="module", params=[*MODELS, pytest.param(GPU, marks=pytest.mark.gpu)])
def guarded(request):
    if request.param == GPU and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    model = (
        create_filled_model(create_4_gb_transformer, "cuda")
        if request.param == GPU
        else create_filled_model(MODELS[request.param], "cpu")
    )
    return request.param, WeightGuard(model), list(model.state_dict().values())


def test_clean_scan(compare_timing, guarded):
    name, guard, tensors = guarded
    size = sum(tensor.nbytes for tensor in tensors)
    note = f"{size / 1e6:.0f} MB; the guard takes {guard.nbytes / size:.2%}"
    assert compare_timing(f"clean scan, {name}", "ours", guard.repair, note=note).intact


def test_torch_sum(compare_timing, guarded):
    name, _, tensors = guarded
    compare_timing(
        f"clean scan, {name}", "torch.sum", lambda: [tensor.sum() for tensor in tensors][-1].item(), target=0.8
    )


@pytest.mark.gpu
def test_memory_bandwidth(compare_timing):
    with torch.device("meta"):
        size = sum(tensor.nbytes for tensor in create_4_gb_transformer().parameters())
    source, target = torch.rand(2, size // 8, device="cuda")

    def copy():
        target.copy_(source)
        torch.cuda.synchronize()

    compare_timing(f"clean scan, {GPU}", "a copy that moves as many bytes", copy, target=0.8)


def test_slice(compare_timing, guarded):
    name, guard, _ = guarded
    assert compare_timing(f"scan a slice of 4 MB, {name}", "ours", lambda: guard.repair(max_bytes=4_000_000)).intact


def test_refresh(compare_timing, guarded):
    name, guard, _ = guarded
    compare_timing(f"refresh, {name}", "ours", guard.refresh, rounds=5)


@pytest.mark.parametrize("flips", [1, 800])
def test_repair(compare_timing, guarded, flips):
    name, guard, tensors = guarded
    space = BitSpace(tensors)
    bits = random_bits(space.offsets[-1], flips, 0)

    def flip_and_repair():
        space.flip_(bits)
        return guard.repair()

    report = compare_timing(f"flip and repair {flips} of the bits, {name}", "ours", flip_and_repair, rounds=5)
    assert sum(report.repaired.values()) == flips

import argparse

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from rcmodel import InputError
from rcmodel.io.tensor_file import compute_checksum
from rcmodel.model.backbones import open_backbone, rebuild_backbone

RESNET, VIT = "test_resnet", "test_vit"  # timm's smallest architectures


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def assert_weights_equal(module, state_dict):
    assert all(torch.equal(tensor, state_dict[key]) for key, tensor in module.state_dict().items())


@pytest.fixture(scope="module")
def state_dict():
    return timm.create_model(RESNET, num_classes=7).state_dict()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.ckpt"


CHECKPOINT_LAYOUTS = {
    "plain": lambda weights: weights,
    "distributed": lambda weights: add_prefix("module.", weights),
    "compiled": lambda weights: {"model": add_prefix("_orig_mod.module.", weights), "args": argparse.Namespace(a=1)},
    "wrapper": lambda weights: add_prefix("backbone.", weights) | {"head.weight": torch.ones(2, 2)},
    "lightning": lambda weights: {"epoch": 3, "state_dict": add_prefix("model.", weights) | {"loss.w": torch.ones(2)}},
    "unknown_container": lambda weights: {"net": weights, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "no_counters": lambda weights: {key: tensor for key, tensor in weights.items() if tensor.ndim},
}


@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_checkpoint_layouts_load_every_tensor(state_dict, path, layout):
    torch.save(CHECKPOINT_LAYOUTS[layout](state_dict), path)
    backbone = open_backbone(RESNET, weights=path)
    assert backbone.pretrained
    assert_weights_equal(backbone.module, state_dict)


def test_safetensors_file_loads_under_any_suffix(state_dict, path):
    save_file(add_prefix("backbone.", state_dict), path)
    assert_weights_equal(open_backbone(RESNET, weights=path).module, state_dict)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: {k: v for k, v in weights.items() if "layer4" not in k}, "missing keys 'layer4"),
        (lambda weights: weights | {"layer1.1.conv1.weight": torch.ones(1)}, "unexpected keys 'layer1.1.conv1"),
        (lambda weights: weights | {"bn1.bias": torch.ones(5)}, r"other shapes 'bn1.bias: \[5\]"),
        (lambda weights: weights | {"bn1.bias": weights["bn1.bias"] * torch.nan}, "NaN values 'bn1.bias'"),
        (lambda weights: {"features.0.weight": torch.ones(1)}, "the file's keys are 'features.0.weight'"),
        (lambda weights: {"student": weights, "teacher": {k: v + 1 for k, v in weights.items()}}, "'teacher.'"),
        (lambda weights: nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear"),
        (lambda weights: [1, 2], "no state dict"),
    ],
)
def test_incomplete_or_foreign_weights_are_refused_with_file_and_keys(state_dict, path, edit, message):
    torch.save(edit(state_dict), path)
    with pytest.raises(InputError, match=f"weights.ckpt .*{message}"):
        open_backbone(RESNET, weights=path)


def test_damaged_weights_file_is_named(path):
    path.write_text("<html>404</html>")
    with pytest.raises(InputError, match=r"weights\.ckpt is damaged"):
        open_backbone(RESNET, weights=path)


def test_transformer_is_resized_to_whole_patches_as_timm_resizes_it(path):
    weights = timm.create_model(VIT).state_dict()
    torch.save(add_prefix("backbone.", weights), path)
    backbone = open_backbone(VIT, weights=path, size=(60, 100))
    assert (backbone.fixed_size, backbone.patch_size) == ((64, 96), 16)
    overlay = {"state_dict": weights}
    expected = timm.create_model(VIT, pretrained=True, pretrained_cfg_overlay=overlay, img_size=(64, 96))
    assert_weights_equal(backbone.module, expected.state_dict())


def test_transformer_with_another_patch_size_is_refused(path):
    torch.save(timm.create_model(VIT, patch_size=32).state_dict(), path)
    with pytest.raises(InputError, match=r"patch_embed\.proj\.weight"):
        open_backbone(VIT, weights=path)


def test_stored_transformer_keeps_a_size_that_is_no_patch_multiple():
    stored = timm.create_model(VIT, img_size=(60, 60), num_classes=0).state_dict()
    module = rebuild_backbone(VIT, (60, 60), stored)
    module.load_state_dict(stored)
    assert module.patch_embed.grid_size == (3, 3)


@pytest.mark.parametrize("is_custom", [False, True])
def test_weights_load_into_a_copy_of_a_module(path, is_custom):
    source, module = open_backbone("tiny").module, open_backbone("tiny").module
    original_checksum = compute_checksum(module.state_dict())
    torch.save(source.state_dict(), path)
    backbone = open_backbone(module if is_custom else "tiny", weights=path)
    assert_weights_equal(backbone.module, source.state_dict())
    assert backbone.pretrained and compute_checksum(module.state_dict()) == original_checksum


def test_squeezenet_returns_features_and_a_stored_one_keeps_its_logits(path):
    source, images = torchvision.models.squeezenet1_1().eval(), torch.rand(2, 3, 64, 64)
    torch.save(add_prefix("module.", source.state_dict()), path)
    module = open_backbone("torchvision:squeezenet1_1", weights=path).module.eval()
    torch.testing.assert_close(module(images), source.features(images).mean((2, 3)))
    stored = rebuild_backbone("torchvision:squeezenet1_1", (64, 64), add_prefix("backbone.", source.state_dict()))
    stored.load_state_dict(source.state_dict())
    assert torch.equal(stored.eval()(images), source(images))


@pytest.mark.parametrize(
    ("architecture", "mean", "side", "fixed_size"),
    [("efficientnet_v2_l", 0.5, 480, None), ("vit_h_14", 0.485, 518, (518, 518))],
)
def test_torchvision_backbone_has_the_preprocessing_of_its_weights(monkeypatch, architecture, mean, side, fixed_size):
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: nn.Sequential(nn.Linear(1, 1)))  # too large
    backbone = open_backbone(f"torchvision:{architecture}", pretrained=False)
    assert (backbone.mean[0], backbone.pretraining_size, backbone.fixed_size) == (mean, (side, side), fixed_size)


def test_torchvision_transformer_loads_weights_at_another_size(monkeypatch, path):
    def build_small_transformer(_, image_size):
        return torchvision.models.VisionTransformer(image_size, 16, 1, 2, 8, 8)

    monkeypatch.setattr(torchvision.models, "get_model", build_small_transformer)
    source = build_small_transformer("", 224)
    torch.save(source.state_dict(), path)
    backbone = open_backbone("torchvision:vit_b_16", weights=path, size=(60, 60))
    assert backbone.fixed_size == (64, 64) and backbone.module(torch.rand(1, 3, 64, 64)).shape == (1, 8)
    assert torch.equal(backbone.module.conv_proj.weight, source.conv_proj.weight)

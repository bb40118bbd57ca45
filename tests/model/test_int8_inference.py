"""The photograph model in int8: the same answers, and no answer from a corrupted product."""

import copy
import json

import pytest
import timm
import torch
from PIL import Image

import rcmodel
from rckernels.int8 import AccumulatorFault, is_accelerated
from rcmodel.acceleration.quantization import create_int8_copy, find_convertible_blocks
from rcmodel.data import Hierarchy
from rcmodel.inference import Predictor
from rcmodel.model import Classifier, EncoderConfig
from rcmodel.model.dinov2 import DinoV2
from rcmodel.model.int8_encoder import get_int8_encoder, uses_int8
from rcmodel.model.patch_encoder import PHOTOGRAPH_BACKBONE, PatchEncoder

FROZEN = {"recipe": "frozen", "backbone": "test_vit", "pretrained": False, "size": 48, "device": "cpu"}
needs_simd = pytest.mark.skipif(not is_accelerated(), reason="int8 is the default only with AVX2 or VNNI")


def create_images(count, seed):
    """Return noise whose two classes overlap in brightness, so that some decisions are close."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    brightness = 100 + 25 * labels + 12 * torch.randn(count, generator=generator)
    images = brightness[:, None, None, None] + 15 * torch.randn(count, 3, 48, 48, generator=generator)
    return images.clamp(0, 255).byte(), [("dark", "light")[label] for label in labels]


IMAGES = create_images(300, 1)[0]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "m.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rcmodel.training.frozen.head_fitting.STEP_COUNT", 25)
        rcmodel.train(create_images(80, 0), path, **FROZEN)
    return path


@pytest.fixture
def model(model_path):
    return rcmodel.load(model_path)


@needs_simd
def test_default_is_int8_and_keeps_answers(model):
    assert uses_int8(model.encoder)
    default, rounded, exact = (rcmodel.predict(model, IMAGES, precision=name) for name in (None, "int8", "fp32"))
    assert default == rounded and sum(a.confidence != b.confidence for a, b in zip(rounded, exact, strict=True)) > 200
    assert sum((a.label, a.nearest) != (b.label, b.nearest) for a, b in zip(rounded, exact, strict=True)) <= 1


@needs_simd
def test_training_falls_back_to_float32_if_int8_is_inaccurate(monkeypatch, tmp_path):
    monkeypatch.setattr("rcmodel.training.frozen.head_fitting.STEP_COUNT", 2)
    monkeypatch.setattr("rcmodel.training.frozen.precision_check.MAX_RELATIVE_LOGIT_ERROR", 1e-6)
    model = rcmodel.train(create_images(12, 0), tmp_path / "m", replay=False, **FROZEN)
    expected = rcmodel.train(create_images(12, 0), precision="fp32", replay=False, **FROZEN)
    assert not uses_int8(model.encoder) and [path.name for path in tmp_path.iterdir()] == ["m"]
    torch.testing.assert_close(model.encoder.pooling.centroids, expected.encoder.pooling.centroids, rtol=0, atol=0)


@pytest.mark.parametrize("site", ["weight", "accumulator", "search"])
def test_predict_repairs_fault_before_answering(model, site, caplog):
    expected = rcmodel.predict(model, IMAGES[:8], precision="int8")
    inject_fault(get_int8_encoder(model.encoder), site)
    assert rcmodel.predict(model, IMAGES[:8], precision="int8") == expected
    assert caplog.text.count("does not match its checksum") == 1


@needs_simd
@pytest.mark.parametrize("site", ["weight", "accumulator", "search", "float weight"])
def test_runtime_repairs_fault_before_answering(model, site):
    runtime = rcmodel.Runtime(model)
    expected = runtime.predict(IMAGES[:8])
    inject_fault(runtime.serving.encoder, site)
    assert runtime.predict(IMAGES[:8]) == expected
    assert "fault" in {event.kind for event in runtime.events}


def inject_fault(encoder, site):
    block = encoder.backbone.blocks[1]
    if site == "accumulator":
        block.attention.pending_fault = AccumulatorFault(3, 2, 29)
    elif site == "float weight":
        encoder.embedding.center.view(torch.int32)[0] ^= 1 << 29
    else:
        (block.contraction if site == "weight" else encoder.pooling.scorers[0]).weight[0, 0] ^= 128


@needs_simd
def test_int8_copy_follows_weights_and_hooks(model):
    before, calls = Predictor(model).compute_features([IMAGES[:2]]), []
    assert get_int8_encoder(model.encoder) is get_int8_encoder(model.encoder)
    model.encoder.backbone.blocks[0].mlp.fc2.weight.mul_(3)
    assert torch.equal(
        after := Predictor(model).compute_features([IMAGES[:2]]),
        Predictor(copy.deepcopy(model)).compute_features([IMAGES[:2]]),
    )
    assert not torch.equal(after, before)
    model.encoder.backbone.blocks[0].mlp.fc2.register_forward_hook(lambda *_: calls.append(1))
    rcmodel.predict(model, IMAGES[:2])
    assert calls == [1]


def test_precision_option(cli, model_path, tmp_path):
    Image.fromarray(IMAGES[0].permute(1, 2, 0).numpy()).save(path := tmp_path / "a.png")
    rows = [
        json.loads(cli("predict", model_path, path, "--json", "--device", "cpu", "--precision", name).out)
        for name in ("INT8", "bf16", "fp32")
    ]
    assert len({row["nearest"] for row in rows}) == 1 and len({row["confidence"] for row in rows}) == 3
    assert "'int8', 'bf16', 'fp32'" in cli("predict", model_path, path, "--precision", "int4").err
    convolutional = rcmodel.train(create_images(8, 0), backbone="tiny", size=16, epochs=1, device="cpu")
    with pytest.raises(rcmodel.InputError, match="int8 needs a frozen transformer"):
        rcmodel.predict(convolutional, path, precision="int8")


@pytest.mark.parametrize(
    ("options", "is_convertible"),
    [
        ({}, True),
        ({"init_values": 0.5, "qkv_bias": False, "reg_tokens": 2}, True),
        ({"qk_norm": True}, False),
        ({"act_layer": "silu"}, False),
        ({"norm_layer": "rmsnorm"}, False),
        ({"block_fn": timm.models.vision_transformer.ResPostBlock}, False),
    ],
)
@torch.no_grad()
def test_only_standard_blocks_are_converted(options, is_convertible):
    torch.manual_seed(0)
    module, images = (
        timm.create_model("test_vit", img_size=48, num_classes=0, **options).eval(),
        torch.rand(2, 3, 48, 48),
    )
    for name, parameter in module.blocks.named_parameters():  # so that each block changes its input
        parameter.add_(torch.randn_like(parameter) * (0.1 if "weight" in name else 0.3))
    assert len(find_convertible_blocks(module)) == len(module.blocks) * is_convertible
    assert (create_int8_copy(module)(images) - module(images)).norm() <= 0.05 * is_convertible * module(images).norm()


@torch.no_grad()
def test_stored_dinov2_matches_timm_and_loads_without_it(python, tmp_path):
    torch.manual_seed(0)
    backbone = timm.create_model(PHOTOGRAPH_BACKBONE, img_size=(28, 42), num_classes=0, init_values=0.7)
    config = EncoderConfig(PHOTOGRAPH_BACKBONE, (28, 42), (28, 42), (0.5,) * 3, (0.2,) * 3, (2, 11))
    model, images = (
        Classifier(PatchEncoder(config, backbone), Hierarchy((("a",), ("b",))), 8).eval(),
        torch.rand(2, 3, 28, 42),
    )
    rcmodel.save(model, tmp_path / "m")
    loaded = rcmodel.load(tmp_path / "m").encoder
    assert isinstance(loaded.backbone, DinoV2)
    torch.testing.assert_close(loaded.extract_tokens(images), model.encoder.extract_tokens(images))
    torch.testing.assert_close(loaded.backbone(images), backbone(images))
    script = "import sys, torch, rcmodel as r; r.predict(r.load(sys.argv[1]), torch.rand(3, 9, 9)); print(*sys.modules)"
    assert not {"timm", "torchvision", "torch._dynamo", "scipy.special"} & set(
        python("-c", script, tmp_path / "m").split()
    )


@pytest.mark.gpu
def test_cuda_graph_gives_answers_of_float32(model, monkeypatch):
    monkeypatch.setattr("rcmodel.inference.predictor.FAST_COPY_MIN_PIXELS", 0)
    expected, predictor = Predictor(model, precision="fp32").judge(IMAGES), Predictor(copy.deepcopy(model).cuda())
    judgements = [predictor.judge(batch) for batch in IMAGES.split(50)]
    assert predictor._graph.is_captured
    assert (torch.cat([judgement.nearest for judgement in judgements]).cpu() != expected.nearest).sum() <= 1

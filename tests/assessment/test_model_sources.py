"""Each way of naming a model gives the answers of a plain evaluation script."""

import copy
import hashlib
import json
import sys
import types
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import rcmodel
from rcmodel import InputError
from rcmodel.assessment import stress
from rcmodel.assessment.adapters.model_sources import load_model
from rcmodel.assessment.adapters.preprocessing import NO_NORMALIZATION, PreprocessedModule
from rcmodel.cli.commands.stress import parse_classes, parse_size


@pytest.fixture(scope="module")
def photograph_directory(tmp_path_factory):
    from sklearn.datasets import load_sample_images

    directory, rng = tmp_path_factory.mktemp("photographs"), np.random.default_rng(0)
    for name, pixels in zip(("china", "flower"), load_sample_images().images, strict=True):
        (directory / name).mkdir()
        for index, (top, left) in enumerate(rng.integers(300, size=(6, 2))):
            Image.fromarray(pixels[top : top + 90, left : left + 130]).save(directory / name / f"{index}.png")
    return directory


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_named_model_matches_its_librarys_own_pipeline(library, photograph_directory, tmp_path):
    torch.manual_seed(0)
    if library == "timm":
        import timm

        name, module = "test_resnet.r160_in1k", timm.create_model("test_resnet.r160_in1k", num_classes=2)
        transform = timm.data.create_transform(**timm.data.resolve_data_config(module.pretrained_cfg))
    else:
        from torchvision import models

        name, module = "squeezenet1_1", models.squeezenet1_1(num_classes=2)
        transform = models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in module.state_dict().items()}}, tmp_path / "w.pt"
    )
    loaded = load_model(f"{library}:{name}", tmp_path / "w.pt", None, torch.device("cpu"))
    paths, steps = sorted(photograph_directory.glob("*/0.png")), loaded.preprocessing
    pixels = steps.read_store([(path, "") for path in paths])[torch.arange(2)]
    actual = (pixels / 255 - torch.tensor(steps.mean)[:, None, None]) / torch.tensor(steps.std)[:, None, None]
    expected = torch.stack([transform(Image.open(path)) for path in paths])
    assert (actual - expected).abs().mean() < 0.002
    assert torch.equal(loaded.module.eval()(expected), module.eval()(expected))


def test_command_prints_preprocessing_and_class_order(cli, photograph_directory, skip_except, tmp_path):
    import timm

    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), weights := tmp_path / "weights.pth")
    (tmp_path / "data").mkdir()
    for path in photograph_directory.iterdir():
        (tmp_path / "data" / path.name).symlink_to(path)
    options = "--weights", weights, "--size", "32x48", "--crop", "none", "--classes", "flower,china"
    outcome = cli(
        "stress", "timm:test_resnet", tmp_path / "data", "-o", tmp_path, *options, "--skip", ",".join(skip_except())
    )
    assert outcome.status == 0, outcome.err
    assert "resize to 32 x 48; RGB in [0, 1]; mean 0.5" in outcome.err and "'flower', 'china'" in outcome.err
    setup = json.loads((tmp_path / "results.json").read_text())["setup"]
    assert setup["model_sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_frozen_backbone_model_runs_every_part(device, write_digits, digit_directory, small_sizes, tmp_path):
    options = {"recipe": "frozen", "backbone": "test_vit", "pretrained": False, "size": 32, "device": device}
    model = rcmodel.train(write_digits(tmp_path, range(200)), **options)
    sizes, scenarios = replace(small_sizes, flips=4, intervals=2), ["faults-0.5", "pgd", "new-classes"]
    results = stress(model, digit_directory, sizes=sizes, scenarios=scenarios, corruptions=["jpeg"])
    assert results.accuracy == rcmodel.evaluate(model, digit_directory).accuracy > 0.5
    faults, attack, new_classes = results.scenarios
    assert faults.resilience == 1 and attack.resilience < 0.9 and new_classes.levels[0].depth.value > 0
    assert results.hardware.activations and results.failure_record and results.examples


def get_expected_answers(model, results):
    images = [torch.tensor(np.array(Image.open(image.path).convert("RGB"))) for image in results.baseline.images]
    return [model.classes[index] for index in model(torch.stack(images).permute(0, 3, 1, 2) / 255).argmax(1)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("batch_size", [7, None])
def test_exported_program_matches_its_module(batch_size, device, linear_model, digit_directory, small_sizes, tmp_path):
    dynamic_shapes = None if batch_size else ({0: torch.export.Dim("batch")},)
    program = torch.export.export(linear_model, (torch.rand(batch_size or 2, 3, 8, 8),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path := tmp_path / "model.pt2")
    options = {"classes": linear_model.classes, "sizes": small_sizes, "device": device, "seeds": 6}
    scenarios, skip = ["faults-0.6", "pgd"], ["corruptions", "reliability"]
    results = stress(path, digit_directory, recovery="guard", scenarios=scenarios, skip=skip, **options)
    expected = get_expected_answers(linear_model, results)
    assert [image.nearest for image in results.baseline.images] == expected
    faults, attack = results.scenarios
    assert faults.resilience == 1 and faults.trials[0].events and attack.resilience < 0.6
    accuracy, silent_error = attack.levels[0].final_accuracy, attack.levels[0].final_silent_error  # it accepts all
    assert (silent_error.value, silent_error.low) == pytest.approx((1 - accuracy.value, 1 - accuracy.high))
    assert results.hardware.guard.diagnostic_coverage.value == 1
    assert results.hardware.activations is not None


def test_faults_reach_the_copy_of_an_exported_program(linear_model, tmp_path):
    torch.export.save(torch.export.export(linear_model, (images := torch.rand(2, 3, 8, 8),)), tmp_path / "model.pt2")
    original = load_model(tmp_path / "model.pt2", None, None, torch.device("cpu")).module
    duplicate = copy.deepcopy(original)
    next(duplicate.parameters()).data.zero_()
    assert not duplicate(images).any() and torch.equal(original(images), linear_model(images))


def test_function_and_callables_are_imported(
    cli, linear_model, digit_directory, use_small_sizes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.save(linear_model.state_dict(), "weights.pt")
    (tmp_path / "classes.txt").write_text("\r\n".join(linear_model.classes), encoding="utf-8-sig")
    (tmp_path / "project_code.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 10))\n"
        "def invert(images): return 1 - images\n"
        "def darken(images, severity): return images * (severity < 5)\n"
    )
    options = "--weights", "weights.pt", "--classes", "classes.txt", "--skip", "hardware,reliability", "--json"
    functions = "--scenario", "project_code:invert", "--corruption", "project_code:darken"
    outcome = cli("stress", "project_code:build", digit_directory, "-o", "out", *options, *functions)
    assert outcome.status == 0, outcome.err
    results = json.loads(outcome.out)
    assert results["accuracy"] > 0.8 and results["corruptions"][0]["breaking_severity"] == 5
    assert results["weakest"] == "invert" and results["scenarios"][0]["status"] == "fail"


class OutputWrapper(nn.Module):
    def __init__(self, model, convert):
        super().__init__()
        self.model, self.convert = model, convert

    def forward(self, images):
        return self.convert(self.model(images))


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: OrderedDict(logits=logits),
        lambda logits: types.SimpleNamespace(logits=logits),
        lambda logits: logits[:, 1:] - logits[:, :1],
        lambda logits: logits[:, 1] - logits[:, 0],
    ],
    ids=["mapping", "attribute", "one column", "vector"],
)
def test_output_objects_and_single_logits_match_two_logits(convert, linear_model, unseen_digits, small_sizes):
    classes = linear_model.classes[:2]
    binary = OutputWrapper(linear_model, lambda logits: logits[:, :2])
    samples = [(image, name) for image, name in zip(*unseen_digits, strict=True) if name in classes]
    options = {"classes": classes, "sizes": small_sizes, "scenarios": ["fgsm"], "skip": ["corruptions", "reliability"]}
    expected, actual = (stress(model, samples, **options) for model in (binary, OutputWrapper(binary, convert)))
    assert actual.baseline == expected.baseline and actual.accuracy > 0.9
    assert actual.resilience == expected.resilience < 1


def test_sensor_range_is_applied(prototype_system, linear_model, unseen_digits, skip_except):
    from rcmodel.data import PixelFormat

    twelve_bit = (unseen_digits[0].int() * 16 + 7).to(torch.uint16), unseen_digits[1]
    model = copy.deepcopy(prototype_system.model)
    model.pixel_format = PixelFormat((0, 4095))
    for reference, module in ((prototype_system.model, model), (linear_model, linear_model)):
        results = stress(module, twelve_bit, skip=skip_except())
        assert results.baseline == stress(reference, unseen_digits, skip=skip_except()).baseline
        assert results.setup.preprocessing.startswith("sensor range 0 to 4095")
    assert model.pixel_format == PixelFormat((0, 4095))


@pytest.mark.parametrize("crop", [1.0, "none"])
def test_bands_are_selected_once(crop, skip_except):
    labels = torch.arange(40) % 2
    images = torch.eye(3)[2 * labels][:, :, None, None] * (0.5 + torch.rand(40, 3, 6, 6) / 2)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2, bias=False))
    model[2].weight.data = torch.tensor([[0.0, 0, 1], [1, 0, 0]])  # class 0 is red, and it reads red last
    assert stress(model, (images, labels), skip=skip_except(), bands=(3, 2, 1), crop=crop).accuracy == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("timm:resnet81", {}, "no model 'timm:resnet81'; did you mean timm:resnet"),
        ("torchvision:resnet81", {}, "did you mean torchvision:resnet"),
        ("timm:test_resnet", {"weights": "absent.pth"}, "no weights file absent.pth"),
        ("absent_module:build", {}, "cannot import absent_module:build"),
        ("os:getcwd", {}, "must return a torch.nn.Module, got str"),
        ("model.pth", {}, "does not say which architecture .* --weights model.pth"),
        ("absent.pt2", {}, "does not exist"),
        ("model.safetensors", {"weights": "other.pth"}, "weights apply to timm:NAME"),
        (nn.Sequential(nn.Flatten(), nn.Linear(192, 1), nn.Sigmoid()), {}, "remove its final sigmoid"),
        (nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192, track_running_stats=False)), {}, "as in training mode"),
    ],
)
def test_invalid_model_is_named(model, options, message, unseen_digits):
    with pytest.raises(InputError, match=message):
        stress(model, unseen_digits, **options)


@pytest.mark.parametrize("text", ["96x128", "96 X 128", "96,128", "(96, 128)", "96×128"])
def test_size_is_parsed_as_people_type_it(text):
    assert parse_size(text) == (96, 128) and parse_size("96") == (96, 96) and parse_classes("a,b") == ["a", "b"]


class FlattenByView(nn.Module):
    def forward(self, features):
        return features.view(len(features), -1)


@pytest.mark.parametrize(("flatten", "is_channels_last"), [(nn.Flatten(), True), (FlattenByView(), False)])
def test_channels_last_is_used_only_if_the_model_permits_it(flatten, is_channels_last):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), flatten, nn.Linear(4 * 16, 2))
    images = torch.rand(3, 3, 4, 4)
    expected, module = model(images), PreprocessedModule(model, NO_NORMALIZATION, is_grey=False)
    module.select_layout_(images)
    assert module.is_channels_last == is_channels_last != model[0].weight.is_contiguous()
    torch.testing.assert_close(module(images), expected)

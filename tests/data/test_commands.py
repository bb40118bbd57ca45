"""Every command reads a sensor's files with the model's pixel format, and an export as its splits."""

import json
import re

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import rcmodel
from rcmodel.assessment.runner.stress_plan import PARTS
from rcmodel.data import PixelFormat

CLASSES = ["zero", "one", "two"]
SPLIT_SLICES = {"train": slice(0, 120), "valid": slice(120, 165), "test": slice(165, 225)}


def encode_bands(pixels):
    """Return [..., H, W, 4] 12-bit values with the image in band 4, and constants in the others."""
    values = np.full((*pixels.shape, 4), 2000, np.uint16)
    values[..., 3] = pixels.astype(np.uint16) * 16 + 15
    return values


@pytest.fixture(scope="module")
def root(digits, tmp_path_factory):
    """The same export twice: as 8-bit grey in `reference`, and as four 12-bit bands in `sensor`."""
    root = tmp_path_factory.mktemp("exports")
    indices = [index for index, label in enumerate(digits[1]) if label in CLASSES]
    for split, split_slice in SPLIT_SLICES.items():
        for index in indices[split_slice]:
            pixels = digits[0][index, 0].numpy()
            reference_path, sensor_path = (
                root / name / split / digits[1][index] / f"{index}.tif" for name in ("reference", "sensor")
            )
            reference_path.parent.mkdir(parents=True, exist_ok=True)
            sensor_path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(reference_path)
            tifffile.imwrite(sensor_path, encode_bands(pixels), photometric="minisblack", planarconfig="contig")
    options = {"backbone": "tiny", "flips": False, "epochs": 6, "device": "cpu"}
    model = rcmodel.train(root / "sensor", root / "sensor.safetensors", bands=[4], **options)
    model.pixel_format = PixelFormat()  # the same weights for the reference files
    rcmodel.save(model, root / "reference.safetensors")
    return root


@pytest.fixture(scope="module")
def reference_pixels(root):
    return np.stack([np.array(Image.open(path)) for path in sorted(root.glob("reference/test/*/*"))])


@pytest.fixture
def run_on_both(root, cli):
    """Run a command with each model on its own export, and return both standard outputs."""

    def run(command, *arguments):
        outputs = []
        for name in ("sensor", "reference"):
            formatted = [str(argument).format(data=root / name, name=name) for argument in arguments]
            outcome = cli(command, root / f"{name}.safetensors", *formatted)
            assert outcome.status == 0, outcome.err
            outputs.append(outcome.out.replace(str(root / name), ""))
        return outputs

    return run


def test_training_stores_the_format_and_learns_only_from_the_training_split(root):
    model = rcmodel.load(root / "sensor.safetensors")
    assert model.pixel_format == PixelFormat((0, 4095), bands=(4,)) and model.classes == sorted(CLASSES)
    training_images = {np.array(Image.open(path)).tobytes() for path in root.glob("reference/train/*/*")}
    assert {pixels[0].numpy().tobytes() for pixels in model.replay.memory.pixels} <= training_images


def test_predict_matches_reference(run_on_both):
    sensor, reference = run_on_both("predict", "{data}/test", "--json")
    assert sensor == reference and all(name in sensor for name in CLASSES)


def test_evaluate_matches_reference_on_the_test_split(run_on_both):
    sensor, reference = map(json.loads, run_on_both("evaluate", "{data}", "--json"))
    assert sensor == reference and sensor["images"] == 60 and sensor["accuracy"] > 0.7


def test_ask_matches_reference(run_on_both, tmp_path):
    run_on_both("ask", "{data}/test", "-o", tmp_path / "{name}.csv")
    tables = ((tmp_path / f"{name}.csv").read_text() for name in ("sensor", "reference"))
    sensor, reference = (re.sub("-[0-9a-f]{8},", ",", table) for table in tables)  # a cluster name's path checksum
    assert sensor.replace("/sensor/", "/reference/") == reference and len(sensor.splitlines()) > 1


def test_adapt_matches_reference_and_keeps_the_format(run_on_both, tmp_path):
    run_on_both("adapt", "{data}/test", "-o", tmp_path / "{name}.safetensors")
    sensor, reference = (rcmodel.load(tmp_path / f"{name}.safetensors") for name in ("sensor", "reference"))
    assert sensor.pixel_format == PixelFormat((0, 4095), bands=(4,))
    assert sensor.replay.fingerprint == reference.replay.fingerprint


def test_runtime_matches_reference_after_reloading(root, reference_pixels, tmp_path):
    rcmodel.Runtime(rcmodel.load(root / "sensor.safetensors")).save(tmp_path / "state")
    runtime = rcmodel.Runtime.load(tmp_path / "state")
    reference = rcmodel.Runtime(rcmodel.load(root / "reference.safetensors")).predict(reference_pixels[..., None])
    values = encode_bands(reference_pixels)
    for images in (values, torch.from_numpy(values).permute(0, 3, 1, 2)):
        predictions = runtime.predict(images)
        assert [row.confidence for row in predictions] == pytest.approx([row.confidence for row in reference], abs=1e-4)


def test_onnx_graph_takes_raw_sensor_values(root, reference_pixels, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = rcmodel.load(root / "sensor.safetensors")
    rcmodel.export(model, tmp_path / "model.onnx")
    values = encode_bands(reference_pixels).transpose(0, 3, 1, 2).astype(np.float32)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": values})
    np.testing.assert_allclose(logits, model(torch.from_numpy(reference_pixels)[:, None] / 255).detach(), atol=1e-3)


def test_stress_matches_reference_on_the_test_split(root):
    sensor, reference = (
        rcmodel.stress(root / f"{name}.safetensors", root / name, skip=list(PARTS)) for name in ("sensor", "reference")
    )
    assert sensor.accuracy == reference.accuracy > 0.7 and sensor.image_count == reference.image_count <= 60

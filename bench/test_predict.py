"""From files to predictions, and one training step, against a plain timm script with the same backbone and size."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import rcmodel
from rcmodel.acceleration import keep_freed_memory
from rcmodel.training import PRESETS, PrototypeObjective, Step

# The image count, their height and width, and the backbone's input.
JOBS = {"thumbnails": (1500, (32, 32), 96), "photographs": (200, (480, 480), 224)}
PLAIN = {
    "plain fp32": (torch.float32, torch.contiguous_format),
    "plain bf16, channels-last": (torch.bfloat16, torch.channels_last),
}


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    """A directory of smooth random images in ten tints, and a model briefly trained on training_pairs of them."""
    keep_freed_memory()  # for every implementation alike
    count, shape, side = JOBS[request.param]
    directory, random = tmp_path_factory.mktemp(request.param), np.random.default_rng(0)
    tints = random.integers(0, 170, (10, 3))
    for index in range(count):
        (directory / str(index % 10)).mkdir(exist_ok=True)
        coarse = Image.fromarray((tints[index % 10] + random.integers(0, 85, (16, 16, 3))).astype(np.uint8))
        coarse.resize(shape, Image.Resampling.BICUBIC).save(directory / str(index % 10) / f"{index}.jpg")
    training_pairs = [(path, path.parent.name) for path in directory.glob("*/*") if int(path.stem) < count // 2]
    model = rcmodel.train(training_pairs, pretrained=False, size=side, epochs=2, batch_size=16, device="cpu")
    return f"{count} {request.param} at {side} px", directory, side, model


@pytest.mark.parametrize("implementation", ["ours", *PLAIN])
def test_predict(compare_timing, job, implementation):
    description, directory, side, model = job
    if implementation == "ours":
        predictions = compare_timing(
            f"predict {description}", implementation, lambda: rcmodel.predict(model, directory), rounds=2, warmup=0
        )
        assert not any(answer.error for answer in predictions)
        return
    dtype, layout = PLAIN[implementation]
    network = timm.create_model("resnet18", num_classes=10).eval().to(memory_format=layout)
    steps = [transforms.Resize((side, side)), transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]

    @torch.inference_mode()
    def predict_plain():
        loader = DataLoader(
            datasets.ImageFolder(directory, transforms.Compose(steps)), 64 if side < 224 else 16, num_workers=1
        )
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            return [network(images.to(memory_format=layout)).argmax(1) for images, _ in loader]

    compare_timing(
        f"predict {description}",
        implementation,
        predict_plain,
        rounds=2,
        warmup=0,
        target=2 if dtype == torch.float32 else None,
    )


@pytest.mark.parametrize("implementation", ["ours", *PLAIN])
def test_training_step(compare_timing, implementation):
    keep_freed_memory()
    images, labels = torch.rand(128, 3, 64, 64), torch.arange(128) % 10
    if implementation == "ours":
        model = rcmodel.train((images[:20], labels[:20]), pretrained=False, size=64, epochs=1, device="cpu")
        ours = Step(PrototypeObjective(model, PRESETS["default"]).train(), 1e-4)
        compare_timing("training step, 128 images at 64 px", implementation, lambda: ours(images, labels), rounds=4)
        return
    dtype, layout = PLAIN[implementation]
    network = timm.create_model("resnet18", num_classes=10).to(memory_format=layout)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def run_plain_step():
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = torch.nn.functional.cross_entropy(network(images.to(memory_format=layout)), labels)
        loss.backward(), optimizer.step(), optimizer.zero_grad()

    compare_timing("training step, 128 images at 64 px", implementation, run_plain_step, rounds=4)


def test_help(compare_timing, pytestconfig):
    command = [sys.executable, "-m", "rcmodel", "--help"]
    options = {"check": True, "capture_output": True, "cwd": pytestconfig.rootpath}
    compare_timing(
        "rcmodel --help", "ours", lambda: subprocess.run(command, **options), rounds=5, note="target: under 0.3 s"
    )

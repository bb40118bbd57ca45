"""The corruption sweep, from files to answers, against plain loops over the same corruptions and the same ResNet-18."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

from rcmodel.acceleration import keep_freed_memory
from rcmodel.assessment import CORRUPTIONS, Sizes, stress
from rcmodel.assessment.adapters.preprocessing import IMAGENET_NORMALIZATION
from rcmodel.assessment.runner.stress_plan import PARTS
from rcmodel.assessment.scenarios.corruptions import SEVERITIES, quantize_images

IMAGE_COUNT, SIDE, BATCH_SIZE = 120, 96, 64
WORK = f"9 corruptions x 5 severities on {IMAGE_COUNT} photographs at {SIDE} px"
DETERMINISTIC_CORRUPTION = "defocus-blur"  # every implementation must get the same accuracy under it
MEAN, STD = IMAGENET_NORMALIZATION


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Crops of two photographs, as JPEG files of 320 x 240."""
    keep_freed_memory()  # for every implementation
    root, rng = tmp_path_factory.mktemp("photographs"), np.random.default_rng(0)
    for label, pixels in enumerate(load_sample_images().images):
        (root / str(label)).mkdir()
        for index, (top, left) in enumerate(rng.integers([187, 320], size=(IMAGE_COUNT // 2, 2))):
            Image.fromarray(pixels[top : top + 240, left : left + 320]).save(root / str(label) / f"{index}.jpg")
    return root


@pytest.fixture(scope="module")
def dataset(directory):
    transform = v2.Compose([v2.PILToTensor(), v2.Resize(SIDE), v2.CenterCrop(SIDE), v2.ToDtype(torch.float, True)])
    return datasets.ImageFolder(directory, transform)


@pytest.fixture(scope="module")
def model(dataset):
    """Random convolutions, and a last layer that separates the mean features of the two classes."""
    torch.manual_seed(0)
    module = timm.create_model("resnet18", num_classes=2, zero_init_last=False).eval().requires_grad_(False)
    images = v2.functional.normalize(torch.stack([image for image, _ in dataset]), MEAN, STD)
    first, second = module.forward_head(module.forward_features(images), True).view(2, IMAGE_COUNT // 2, -1).mean(1)
    module.fc.weight.copy_(torch.stack([first, second]))
    module.fc.bias.copy_(-torch.stack([first @ first, second @ second]) / 2)
    return module


@torch.inference_mode()
def measure_accuracy(model, batches, corruption, severity, memory_format=torch.contiguous_format):
    correct_count = 0
    for images, labels in batches:
        images = v2.functional.normalize(quantize_images(corruption(images, severity)) / 255, MEAN, STD)
        correct_count += (model(images.contiguous(memory_format=memory_format)).argmax(1) == labels).sum().item()
    return correct_count / IMAGE_COUNT


def run_plain_loop(model, batches, memory_format):
    model.to(memory_format=memory_format)
    measure_accuracy(model, batches, lambda images, _: images, 0, memory_format)
    return {
        name: [measure_accuracy(model, batches, corruption, severity, memory_format) for severity in SEVERITIES]
        for name, corruption in CORRUPTIONS.items()
    }


def test_ours(compare_timing, model, directory, dataset):
    options = {"size": (SIDE, SIDE), "crop": 1.0, "mean": MEAN, "std": STD, "skip": set(PARTS) - {"corruptions"}}
    sizes = Sizes(corruption_image_count=IMAGE_COUNT)
    results = compare_timing(WORK, "ours", lambda: stress(model, directory, sizes=sizes, **options), rounds=1, warmup=0)
    (sweep,) = (item for item in results.corruptions if item.name == DETERMINISTIC_CORRUPTION)
    expected = measure_accuracy(model, DataLoader(dataset, BATCH_SIZE), CORRUPTIONS[DETERMINISTIC_CORRUPTION], 5)
    assert sweep.severities[5].accuracy.value == expected


@pytest.mark.parametrize("implementation", ["plain loop", "plain loop, decoded once, channels-last"])
def test_plain_loop(implementation, compare_timing, model, dataset):
    def run():
        if implementation == "plain loop":
            return run_plain_loop(model, DataLoader(dataset, BATCH_SIZE), torch.contiguous_format)
        return run_plain_loop(model, list(DataLoader(dataset, BATCH_SIZE)), torch.channels_last)

    assert len(compare_timing(WORK, implementation, run, target=2, rounds=1, warmup=0)) == len(CORRUPTIONS)

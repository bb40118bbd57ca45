import copy

import pytest
import torch
from torch.nn import functional

import rcmodel
from rcmodel.runtime import Runtime, RuntimeSettings

STREAM_START, TEST_START = 1000, 1500  # indices into the shuffled digits; training uses the first part


class DigitSplit:
    """The digits in three identically distributed parts: training, stream and test."""

    def __init__(self, images, names):
        order = torch.randperm(len(names), generator=torch.Generator().manual_seed(0))
        self.images, self.names = images[order], [names[row] for row in order]

    def get_slice(self, start, stop, rule=None, only=None):
        """Return the images of the classes in `only`, with their labels mapped by `rule`."""
        rows = [row for row in range(start, stop) if only is None or self.names[row] in only]
        return self.images[rows], [(rule or {}).get(self.names[row], self.names[row]) for row in rows]

    def get_stream(self, rule=None, only=None):
        return self.get_slice(STREAM_START, TEST_START, rule, only)

    def get_test(self, rule=None, only=None):
        return self.get_slice(TEST_START, len(self.names), rule, only)

    def measure_accuracy(self, runtime, rule=None, only=None, transform=None):
        images, names = self.get_test(rule, only)
        nearest = runtime.score(transform(images) if transform else images).nearest[:, 0].tolist()
        return sum(i >= 0 and runtime.classes[i] == name for i, name in zip(nearest, names, strict=True)) / len(names)

    def run_stream(self, runtime, rule=None, only=None, batch_size=50):
        images, names = self.get_stream(rule, only)
        events = []
        for start in range(0, len(names), batch_size):
            runtime.teach(images[start : start + batch_size], names[start : start + batch_size])
            events += runtime.update()
        return events


@pytest.fixture(scope="session")
def data(digits):
    return DigitSplit(*digits)


@pytest.fixture(scope="session")
def known_classes(data):
    return set(data.names) - {"nine"}


@pytest.fixture(scope="session")
def model_path(data, known_classes, digit_groups, tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "model.safetensors"
    training = data.get_slice(0, STREAM_START, only=known_classes)
    rcmodel.train(training, path, hierarchy=digit_groups, backbone="tiny", flips=False, epochs=8, device="cpu")
    return path


@pytest.fixture
def model(model_path):
    return rcmodel.load(model_path)


@pytest.fixture(scope="session")
def noisy_data_and_model(data, known_classes):
    """Digits with so much noise that a fifth are misclassified, and a model of the known classes."""
    noise = 70 * torch.randn(data.images.shape, generator=torch.Generator().manual_seed(0))
    noisy = DigitSplit((data.images + noise).clamp(0, 255).byte(), data.names)
    training = noisy.get_slice(0, STREAM_START, only=known_classes)
    return noisy, rcmodel.train(training, backbone="tiny", flips=False, colour=False, epochs=6, device="cpu")


@pytest.fixture(scope="session")
def upscaled_data_and_model(data, known_classes):
    """At 8 pixels, the translation test cannot separate an attack from the image content."""
    data = copy.copy(data)
    data.images = functional.interpolate(data.images, 16, mode="bilinear")
    return data, rcmodel.train(
        data.get_slice(0, 1000, only=known_classes), backbone="tiny", flips=False, epochs=4, device="cpu"
    )


@pytest.fixture
def create_runtime(model):
    def create(model=model, **settings):
        return Runtime(model, RuntimeSettings(**{"batch_size": 32, "max_steps": 32} | settings))

    return create

from dataclasses import replace

import pytest
import torch
from torch import nn

import rcmodel
from rcmodel.assessment import Sizes, stress
from rcmodel.assessment.adapters.preprocessing import Preprocessing
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import load_images
from rcmodel.assessment.runner import stress_runner
from rcmodel.assessment.runner.stress_plan import PARTS
from rcmodel.data import Hierarchy


@pytest.fixture(scope="session")
def small_sizes():
    lengths = {"calm": 1, "control": 3, "batch": 20, "points": 3, "intervals": 7, "flips": 20, "guard_flip_count": 20}
    image_counts = {"scoring": 100, "attacked": 20, "corruption_image_count": 60}
    return Sizes(**lengths, **image_counts, queries=14, steps=2, epsilon=40 / 255).with_seeds(1)


@pytest.fixture
def use_small_sizes(small_sizes, monkeypatch):
    """Make `small_sizes` the default, for the command line."""
    monkeypatch.setattr(stress_runner, "get_short_sizes", lambda *_: small_sizes)


@pytest.fixture(scope="session")
def skip_except():
    """Return the value of `skip` that leaves only the given parts."""
    return lambda *kept_parts: [part for part in PARTS if part not in kept_parts]


@pytest.fixture(scope="session")
def unseen_digits(digits):
    """The digits that no model here was trained on."""
    return digits[0][1300:], digits[1][1300:]


@pytest.fixture(scope="session")
def digit_directory(write_digits, tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits"), range(1300, 1474))


@pytest.fixture(scope="session")
def prototype_system(digit_model):
    model = rcmodel.load(digit_model)
    return System(model, model.hierarchy, "runtime", model.replay)


@pytest.fixture(scope="session")
def linear_model(digits, prototype_system):
    """A plain module with the classes of `prototype_system`, fitted by ridge regression."""
    classes = prototype_system.hierarchy.classes
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64, 10))
    inputs = (digits[0][:1300].expand(-1, 3, -1, -1) / 255).flatten(1)
    targets = torch.eye(10)[Hierarchy.from_classes(classes).indices(digits[1][:1300])]
    weight = torch.linalg.solve(inputs.T @ inputs + 3 * torch.eye(192), inputs.T @ targets).T
    module[1].weight.data = (8 * weight).contiguous()
    module[1].bias.data.zero_()
    module.classes = classes
    return module.eval()


@pytest.fixture(scope="session")
def linear_system(linear_model, prototype_system):
    return System(linear_model, prototype_system.hierarchy, "none", prototype_system.replay)


@pytest.fixture(scope="session")
def loaded_images(unseen_digits, prototype_system, small_sizes):
    samples, sizes = list(zip(*unseen_digits, strict=True)), replace(small_sizes, intervals=1, adapting=300)
    read_store = Preprocessing((8, 8)).read_store
    return load_images(samples, prototype_system.hierarchy, read_store, torch.device("cpu"), sizes, 0)


@pytest.fixture(scope="session")
def split(loaded_images):
    return loaded_images[1]


@pytest.fixture(scope="session")
def markup_class_names():
    return ['<script>document.title="run"</script>', '"><img src=x onerror=alert(1)>', r"$\frac{$ {{ 7*7 }}", "猫" * 90]


@pytest.fixture(scope="session")
def full_report(linear_model, unseen_digits, small_sizes, markup_class_names, tmp_path_factory):
    """The output directory and results of a run with every part, on a module whose class names are markup."""
    classes = [*markup_class_names, *linear_model.classes[len(markup_class_names) :]]
    renamed = dict(zip(linear_model.classes, classes, strict=True))
    directory, data = tmp_path_factory.mktemp("report"), (unseen_digits[0], [renamed[n] for n in unseen_digits[1]])
    options = {"corruptions": ["jpeg", "occlusion"], "sizes": replace(small_sizes, flips=120), "min_accuracy": 0.8}
    return directory, stress(linear_model, data, directory, recovery="fine-tune", classes=classes, **options)

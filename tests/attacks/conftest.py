import pytest
import torch
from torch import nn

from rcmodel.attacks import cma_es, fgsm, pgd
from rcmodel.attacks.target_model import MIN_PARAMETER_COUNT

# Every variant of every attack, with a small query budget.
ATTACK_VARIANTS = {
    "fgsm": (fgsm, {}),
    "pgd": (pgd, {"steps": 5, "restarts": 2}),
    "cma-es": (cma_es, {"queries": 60}),
    "cma-es-full": (cma_es, {"queries": 40, "tiles": 2, "full_covariance": True}),
    "cma-es-pixels": (cma_es, {"queries": 60, "pixels": 16}),
}


@pytest.fixture(params=ATTACK_VARIANTS, scope="session")
def attack(request):
    function, settings = ATTACK_VARIANTS[request.param]
    return lambda *arguments, **options: function(*arguments, **{"seed": 0, **settings, **options})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(scope="session")
def create_problem():
    """Create a random model, 8-bit images and its predictions as labels. With `is_large`, attacks copy it."""

    def create(image_count=16, class_count=5, shape=(3, 8, 8), linear=False, is_large=False, device="cpu", seed=0):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            images = torch.randint(256, (image_count, *shape)) / 255
            width = shape[0] if linear else 8
            body = [] if linear else [nn.Conv2d(shape[0], width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            head = nn.Linear(width * shape[1] * shape[2], class_count)
            model = nn.Sequential(*body, nn.Flatten(), nn.Dropout(), head).eval()
            if is_large:
                model.register_parameter("padding", nn.Parameter(torch.zeros(MIN_PARAMETER_COUNT)))
            head.weight *= 10
            head.bias -= model(torch.rand(32, *shape)).mean(0)
            model, images = model.to(device), images.to(device)
            return model, images, model(images).argmax(1)

    return create


@pytest.fixture(scope="session")
def compute_min_margin():
    """For a linear model, compute the exact minimum margin of the correct class over each image's ε-ball."""

    def compute(model, images, labels, epsilon):
        head = model[-1]
        weights = (head.weight[labels, None] - head.weight).detach()
        flat = images.flatten(1)[:, None]
        corners = (flat - epsilon * weights.sign()).clamp(0, 1)
        margins = (corners * weights).sum(2) + (head.bias[labels, None] - head.bias).detach()
        return margins.scatter(1, labels[:, None], torch.inf).amin(1)

    return compute


@pytest.fixture(scope="session")
def wrap_model():
    """Create a module that computes `function(inner, images)`."""

    class WrappedModel(nn.Module):
        def __init__(self, inner, function):
            super().__init__()
            self.inner, self.function = inner, function

        def forward(self, images):
            return self.function(self.inner, images)

    return WrappedModel

"""PGD against torchattacks, and CMA-ES against ART's ThresholdAttack.

By default the models are trained on scikit-learn's digits. To compare on a trained model and real images, set
RCMODEL_BENCH_MODEL to a model file and RCMODEL_BENCH_DATA to a directory of class directories.
"""

import copy
import math
import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

import rcmodel
from rcmodel.acceleration import choose_fast_dtype, create_fast_copy
from rcmodel.attacks import cma_es, pgd

MODEL, DATA = os.environ.get("RCMODEL_BENCH_MODEL"), os.environ.get("RCMODEL_BENCH_DATA")
STEPS = 10
# The peers do not support rejection, so rcmodel also attacks the top logit only.
COMPARABLE_OPTIONS = {"aim_accepted": False, "seed": 0}


@dataclass(frozen=True)
class Case:
    model_name: str
    image_count: int
    levels: int
    queries: int = 0
    device: str = "cpu"

    def __str__(self):
        attack = f"CMA-ES, {self.queries} queries" if self.queries else f"PGD-{STEPS}"
        return f"{attack}, {self.model_name}, {self.image_count} images, {self.levels}/255, {self.device}"


if MODEL:
    LARGE_MODEL = Path(MODEL).stem
    PGD_CASES = [Case(LARGE_MODEL, 128, 3)]
    CMA_CASES = [Case(LARGE_MODEL, 8, 3, 500)]
else:
    LARGE_MODEL = "resnet18"
    # At 8/255 most attacks succeed early, as on an undefended model. At 1/255 most fail, as on a hardened one.
    PGD_CASES = [Case(LARGE_MODEL, 48, 8), Case(LARGE_MODEL, 48, 1)]
    CMA_CASES = [Case(LARGE_MODEL, 2, 3, 200), Case("digits", 16, 30, 200)]
PGD_CASES.append(pytest.param(Case(LARGE_MODEL, 512, 3, device="cuda"), marks=pytest.mark.gpu))


def load_digit_tensors():
    data = load_digits()
    return torch.tensor((data.images * 15).round() / 255, dtype=torch.float32)[:, None], torch.tensor(data.target)


def train_digit_model():
    images, labels = load_digit_tensors()
    block = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
    block += [nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    model = nn.Sequential(*block, nn.Flatten(), nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(512, len(images), (150, 64)):
        optimizer.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model, images, labels


@torch.no_grad()
def create_resnet():
    """Random weights take the same time as trained ones. A fitted last layer gives realistic margins."""
    images, labels = load_digit_tensors()
    images = (functional.interpolate(images[:512], size=32, mode="bilinear").expand(-1, 3, -1, -1) * 255).round() / 255
    body = nn.Sequential(nn.Upsample(size=64, mode="bilinear"), timm.create_model("resnet18", num_classes=0))
    for layer in body.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.clamp_(min=0.1)  # timm starts each residual branch at zero
    ridge = RidgeClassifier(alpha=10).fit(body(images[:256]), labels[:256])
    head = nn.Linear(512, 10)
    head.weight.copy_(10 * torch.tensor(ridge.coef_))
    head.bias.copy_(10 * torch.tensor(ridge.intercept_))
    return body.append(head), images, labels[:512]


def load_trained_model():
    assert DATA, "RCMODEL_BENCH_MODEL needs RCMODEL_BENCH_DATA"
    model = rcmodel.load(MODEL)
    files = [
        (path, class_index)
        for class_index, name in enumerate(model.classes)
        for path in sorted(Path(DATA, name).iterdir())
    ]
    paths, labels = zip(*(files[i] for i in torch.randperm(len(files))[:512]), strict=True)
    images = [to_tensor(Image.open(path).convert("RGB")) for path in paths]
    images = [functional.interpolate(image[None], images[0].shape[1:], mode="bilinear") for image in images]
    return model, (torch.cat(images) * 255).round() / 255, torch.tensor(labels)


@cache
def create_model_and_data(model_name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return (load_trained_model if MODEL else create_resnet if model_name == LARGE_MODEL else train_digit_model)()


@cache
def get_attack_inputs(case):
    model, images, labels = create_model_and_data(case.model_name)
    model = copy.deepcopy(model).to(case.device).eval()
    return model, images[: case.image_count].to(case.device), labels[: case.image_count].to(case.device)


@torch.no_grad()
def measure_accuracy(case, attacked):
    model, images, labels = get_attack_inputs(case)
    assert (attacked - images).abs().max() <= case.levels / 255 + 1e-6
    return float((model(attacked).argmax(1) == labels).double().mean())


def add_synchronization(case, function):
    def run():
        result = function()
        if case.device == "cuda":
            torch.cuda.synchronize()
        return result

    return run


def create_attack_call(case):
    attack = partial(cma_es, queries=case.queries, quantize=True) if case.queries else partial(pgd, steps=STEPS)
    return add_synchronization(case, partial(attack, *get_attack_inputs(case), case.levels / 255, **COMPARABLE_OPTIONS))


@cache
def measure_robust_accuracy(case):
    """This run is also the warm-up."""
    return measure_accuracy(case, create_attack_call(case)().images)


PEER_ACCURACIES = {}


def time_attack(compare_timing, case):
    note = f"accuracy {measure_accuracy(case, get_attack_inputs(case)[1]):.1%} -> {measure_robust_accuracy(case):.1%}"
    note += f" (peer {PEER_ACCURACIES[case]:.1%})" if case in PEER_ACCURACIES else ""
    compare_timing(str(case), "ours", create_attack_call(case), rounds=3, warmup=0, note=note)


def check_peer_accuracy(case, attacked):
    PEER_ACCURACIES[case] = measure_accuracy(case, attacked)
    assert measure_robust_accuracy(case) <= PEER_ACCURACIES[case]


@pytest.mark.parametrize("case", PGD_CASES, ids=str)
def test_torchattacks_pgd(compare_timing, case):
    torchattacks = pytest.importorskip("torchattacks")
    model, images, labels = get_attack_inputs(case)
    epsilon = case.levels / 255
    model = copy.deepcopy(model).to(memory_format=torch.channels_last).requires_grad_(False)
    torchattacks.PGD(model, epsilon, steps=1)(images, labels)
    attack = torchattacks.PGD(model, epsilon, alpha=epsilon / 4, steps=STEPS)
    target = None if case.device == "cuda" else 1.5 if measure_robust_accuracy(case) > 0.4 else 2
    torch.manual_seed(0)
    run = add_synchronization(case, partial(attack, images, labels))
    check_peer_accuracy(case, compare_timing(str(case), "torchattacks", run, target=target, rounds=2, warmup=0))


@pytest.mark.parametrize("case", PGD_CASES, ids=str)
def test_our_pgd(compare_timing, case):
    time_attack(compare_timing, case)


@pytest.mark.filterwarnings("ignore:function_values is not a list")
@pytest.mark.parametrize("case", CMA_CASES, ids=str)
def test_art_threshold_attack(compare_timing, case, tmp_path, monkeypatch):
    evasion = pytest.importorskip("art.attacks.evasion")
    from art.estimators.classification import PyTorchClassifier

    monkeypatch.chdir(tmp_path)  # for the logs of cma
    model, images, labels = get_attack_inputs(case)
    with torch.no_grad():
        classes = model(images).shape[1]
    # It lowers the output for the true class, which as a log-probability depends on all classes and never saturates.
    scores = nn.Sequential(model, nn.LogSoftmax(1)).eval()
    classifier = PyTorchClassifier(
        scores, nn.NLLLoss(), tuple(images.shape[1:]), classes, clip_values=(0, 1), device_type="cpu"
    )
    # A generation is the default population of cma and one test of success. Its other engine, differential
    # evolution, spends more than this whole budget on its first generation.
    generations = math.ceil(case.queries / (5 + int(3 * math.log(images[0].numel()))))
    attack = evasion.ThresholdAttack(classifier, th=case.levels, es=0, max_iter=generations)
    np.random.seed(0)
    run = partial(attack.generate, images.numpy(), labels.numpy())
    check_peer_accuracy(case, torch.tensor(compare_timing(str(case), "ART", run, target=15, rounds=1, warmup=0)))


@pytest.mark.parametrize("case", CMA_CASES, ids=str)
def test_our_cma_es(compare_timing, case):
    time_attack(compare_timing, case)


@pytest.mark.parametrize("implementation", ["its model calls alone", "ours"])
def test_fraction_of_cma_es_time_in_model(compare_timing, implementation):
    case = Case(LARGE_MODEL, 12, 1, 500)
    if implementation == "ours":
        compare_timing(f"{case}: fraction in the model", implementation, create_attack_call(case), rounds=1, warmup=0)
        return
    model, images, labels = get_attack_inputs(case)
    calls = []
    instrumented_model = copy.deepcopy(model)
    instrumented_model.register_forward_pre_hook(
        lambda module, inputs: calls.append((module is instrumented_model, len(inputs[0])))
    )
    cma_es(
        instrumented_model, images, labels, case.levels / 255, queries=case.queries, quantize=True, **COMPARABLE_OPTIONS
    )
    fast_model, batch = create_fast_copy(model, images, choose_fast_dtype("cpu")), images.repeat(12, 1, 1, 1)

    @torch.no_grad()
    def replay_calls():
        for exact, size in calls:
            (model if exact else fast_model)(batch[:size])

    compare_timing(f"{case}: fraction in the model", implementation, replay_calls, target=0.9, rounds=1, warmup=0)

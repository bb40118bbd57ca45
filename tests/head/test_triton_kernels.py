"""What the shared suite cannot reach of the Triton back end: every tiling, slabs, and the range of the split.

These run on CUDA, and in the interpreter, where test_triton.py starts them.
"""

import os
from dataclasses import replace

import pytest
import torch

from rckernels.head import LossWeights, definition, torch_backend
from rckernels.head.backend import LossOptions, Processes

triton_backend = pytest.importorskip("rckernels.head.triton")
plan = pytest.importorskip("rckernels.head.triton.plan")
tuning = pytest.importorskip("rckernels.head.triton.tuning")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
OPTIONS = LossOptions(*LossWeights(0.9, 1.3, 2.0, 0.2, 0.7), 9.0, 0.1, -100, True)
TILING_SHAPE = (130, 40, 130) if INTERPRETED else (300, 70, 130)  # the interpreter is slow
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """A read of scratch that nothing wrote then gives NaN."""

    def new_empty(self, *shape, **keywords):
        tensor = empty(self, *shape, **keywords)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    with torch.no_grad():
        yield


@pytest.fixture
def tune(monkeypatch):
    """Force the general path with a tuning."""

    def set_tuning(tuned):
        monkeypatch.setattr(tuning, "choose_tuning", lambda *_: tuned)
        monkeypatch.setattr(tuning, "choose_few_class_tuning", lambda *_: None)

    plan.get_plan.cache_clear()
    yield set_tuning
    plan.get_plan.cache_clear()


def to_float64(inputs):
    return [x.double() if x.is_floating_point() else x for x in inputs]


def compute_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def compute_loss(backend, inputs, options=OPTIONS, processes=None, product_dtype=None):
    inputs, dtype = (*inputs, None), inputs[0].dtype
    value, state, context = backend.loss(inputs, options, True, processes, dtype, product_dtype)
    return value, *backend.loss_backward(torch.full_like(value, 64), state, context, inputs)


def assert_all_near(actual, expected, limit=5e-6):
    assert [compute_error(*pair) for pair in zip(actual, expected, strict=True)] == pytest.approx(
        [0] * len(actual), abs=limit
    )


@pytest.mark.parametrize("name", [name for name in tuning.TUNINGS if not name.startswith("half")])
def test_every_tiling_with_uneven_slabs_and_split_sums(make_batch, tune, name):
    tune(replace(tuning.TUNINGS[name], slab_bytes=4 * 256 * (64 if INTERPRETED else 128), max_depth=128))
    inputs = make_batch(*TILING_SHAPE, torch.float64 if name == "double" else torch.float32, DEVICE)
    pairs = [(triton_backend, inputs), (torch_backend, inputs), (torch_backend, to_float64(inputs))]
    for actual, eager, expected in zip(*(compute_loss(*pair) for pair in pairs), strict=True):
        assert compute_error(actual, expected) <= (
            1e-11 if name == "double" else 2 * compute_error(eager, expected) + 1e-6
        )


def assert_as_accurate_as_autocast(inputs, product_dtype):
    with torch.enable_grad():
        with torch.autocast(DEVICE, product_dtype):
            value = definition.prototype_loss(*inputs, LossWeights(*OPTIONS[:5]), *OPTIONS[5:])
        peer = torch.autograd.grad(64 * value, inputs[:3])
    actual, expected = (
        compute_loss(triton_backend, inputs, product_dtype=product_dtype),
        compute_loss(torch_backend, to_float64(inputs)),
    )
    assert compute_error(actual[0], expected[0]) < torch.finfo(product_dtype).eps / 4
    # The relu of eq 12-15 makes the error jump with single elements, so the three gradients are judged together.
    ours_flat, peer_flat, exact = (torch.cat([x.flatten() for x in each]) for each in (actual[1:], peer, expected[1:]))
    assert 1e-6 < compute_error(ours_flat, exact) <= compute_error(peer_flat, exact)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", [name for name in tuning.TUNINGS if name.startswith("half")])
def test_every_half_tiling_is_as_accurate_as_autocast(make_batch, tune, name, is_split):
    limits = {"slab_bytes": 2 * 256 * 128, "max_depth": 128} if is_split else {"gradient_tasks": 1, "distance_tasks": 1}
    tune(replace(tuning.TUNINGS[name], **limits))
    assert_as_accurate_as_autocast(make_batch(*TILING_SHAPE, torch.float32, DEVICE), torch.float16)


@pytest.mark.parametrize("shape", [(100, 64, 10), (40, 70, 100), (60, 300, 20)], ids=str)
@pytest.mark.parametrize("product_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_default_half_paths_are_as_accurate_as_autocast(make_batch, shape, product_dtype):
    if INTERPRETED and product_dtype is torch.bfloat16:
        pytest.skip("the interpreter truncates to bfloat16 where a GPU rounds")
    assert_as_accurate_as_autocast(make_batch(*shape, torch.float32, DEVICE), product_dtype)


@pytest.mark.parametrize("shape", [(40, 20, 30), (20, 20, 140)], ids=str)
def test_flat_state_holds_the_gradients(make_batch, shape):
    inputs = make_batch(*shape, torch.float32, DEVICE)
    flat = triton_backend.loss((*inputs, None), OPTIONS, True, None, torch.float32, None, flat=True)[1]
    torch.testing.assert_close(64 * flat, torch.cat([x.flatten() for x in compute_loss(triton_backend, inputs)[1:]]))


def test_dense_gradient_crosses_slabs(make_batch, tune):
    tune(replace(tuning.TUNINGS["exact"], slab_bytes=4 * 64 * 128, max_depth=64))
    floats = make_batch(150, 20, 70, torch.float32, DEVICE)[:3]
    grad = torch.randn(150, 70, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    expected = torch_backend.membership_backward(grad.double(), *to_float64(floats), True)
    assert_all_near(triton_backend.membership_backward(grad, *floats, True), expected)


@pytest.mark.parametrize("options", [OPTIONS, LossOptions(1.0, *[0.0] * 6, -100, True)], ids=["all", "information"])
def test_counts_are_added_up_before_the_criterion(make_batch, options):
    inputs = make_batch(70, 9, 5, torch.float32, DEVICE)
    others = Processes(lambda totals: totals.mul_(1 + torch.arange(len(totals), device=DEVICE) % 3), 3)
    expected = compute_loss(torch_backend, to_float64(inputs), options, others)
    assert_all_near(compute_loss(triton_backend, inputs, options, others), expected)


def test_distances_keep_float32_accuracy_whatever_the_neighbouring_rows_hold(make_batch):
    """One flipped exponent bit makes a prototype huge, and that must not blur the others."""
    z, prototypes, *_ = make_batch(33, 64, 33, torch.float32, DEVICE)
    magnitudes = 10.0 ** torch.arange(-16.0, 17.0, device=DEVICE)[:, None]
    z, prototypes = z * magnitudes, prototypes * magnitudes
    exact = definition.squared_distance(z.double(), prototypes.double())
    norms = z.double().square().sum(1, keepdim=True) + prototypes.double().square().sum(1)
    assert ((triton_backend.squared_distance(z, prototypes, torch.float32) - exact).abs() / norms).max() < 5e-7


@pytest.mark.parametrize(("points", "slopes"), [(1e-15, 1.0), (1e15, 1.0), (1.0, 1e-25), (1e-10, 1e25)])
def test_gradients_keep_float32_accuracy_at_any_magnitude(make_batch, points, slopes):
    floats = [x * points for x in make_batch(40, 24, 30, torch.float32, DEVICE)[:2]]
    grad = slopes * torch.randn(40, 30, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    expected = torch_backend.squared_distance_backward(grad.double(), *to_float64(floats))
    assert_all_near(triton_backend.squared_distance_backward(grad, *floats), expected, 1e-6)

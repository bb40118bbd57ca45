"""Every op on every back end, against the definition in float64."""

from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rckernels
from rckernels.head import LossWeights, definition

WEIGHTS = LossWeights(0.9, 1.3, 2.0, 0.2, 0.7)
# An op, how many of (z, prototypes, radii, target) it takes, and its keywords.
CASES = {
    "distance": ("squared_distance", 2, {}),
    "nearest": ("nearest_prototype", 2, {}),
    "membership": ("membership", 3, {}),
    "relu": ("membership", 3, {"relu": True}),
    "confusion": ("soft_confusion", 4, {}),
    "information": ("information_loss", 4, {}),
    "loss": ("prototype_loss", 4, {}),
    "tuned": (
        "prototype_loss",
        4,
        {"weights": WEIGHTS, "scale": 9.0, "label_smoothing": 0.1, "straight_through": True},
    ),
}
LABELED = [case for case, (_, count, _) in CASES.items() if count == 4]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def call_op(case, inputs, implementation=rckernels, **more):
    name, count, keywords = CASES[case]
    result = getattr(implementation, name)(*inputs[:count], **{**keywords, **more})
    return result[0] if case == "nearest" else result


def compute_results(case, inputs, implementation=rckernels, **more):
    """The value, then the gradients that a fixed random gradient of the value gives."""
    value = call_op(case, inputs, implementation, **more)
    grad = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).to(value)
    return value, *torch.autograd.grad(value, [x for x in inputs[: CASES[case][1]] if x.requires_grad], grad)


def to_float64(inputs):
    return [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in inputs[:3]] + [inputs[3].cpu()]


def assert_near(actual, expected):
    """Within the actual dtype's tolerance of the largest expected value."""
    assert actual.shape == expected.shape
    if actual.numel():
        limit = TOLERANCE[actual.dtype] * max(expected.abs().max().item(), 1e-2)
        assert (actual.cpu().double() - expected.cpu()).abs().max().item() <= limit


def assert_matches(case, inputs, **more):
    actual = compute_results(case, inputs, **more)
    for pair in zip(actual, compute_results(case, to_float64(inputs), definition, **more), strict=True):
        assert_near(*pair)
    return actual


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(128, 64, 10), (67, 19, 7), (5, 3, 40), (270, 150, 133)], ids=str)
def test_values_and_gradients(batch, shape, dtype):
    for case in CASES:
        assert_matches(case, batch(*shape, dtype))


@pytest.mark.parametrize("shape", [(0, 4, 3), (1, 1, 1), (9, 5, 1), (1, 70, 3), (65, 1, 2)], ids=str)
def test_edge_shapes(batch, shape):
    for case in CASES:
        assert_matches(case, batch(*shape))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.integers(1, 140), st.integers(1, 140), st.integers(1, 140), st.sampled_from(list(CASES)))
def test_any_shape(batch, rows, width, classes, case):
    assert_matches(case, batch(rows, width, classes))


def test_no_classes_or_no_features(device):
    ones = torch.ones(3, 4, device=device)
    assert rckernels.squared_distance(ones, ones[:0]).shape == (3, 0)
    assert rckernels.squared_distance(ones[:, :0], ones[:2, :0]).tolist() == [[0, 0]] * 3
    assert rckernels.shannon_criterion(ones.T[:, :0]).shape == (0,)


@pytest.mark.parametrize("term", LossWeights._fields)
def test_each_term_alone(batch, term):
    assert_matches("tuned", batch(70, 20, 6), weights=LossWeights(0.0, 0.0, 0.0, 0.0, 0.0)._replace(**{term: 1.5}))


@pytest.mark.parametrize("straight_through", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_shannon_criterion(device, dtype, straight_through):
    table = torch.tensor(list(product([0.0, 0.25, 7.0, 30.0], repeat=4)), dtype=torch.float64)[:, [0, 1, 3, 2]]
    table[:, 2:] *= 1.5  # keeps the rates off the clamps' corner
    exact, counts = table.T.requires_grad_(), table.to(device, dtype).T.detach().requires_grad_()
    actual = rckernels.shannon_criterion(counts, straight_through)
    expected = definition.shannon_criterion(exact, straight_through)
    assert_near(actual, expected)
    present = (exact[0] + exact[2] > 0) & (exact[1] + exact[3] > 0)  # elsewhere, slopes of 1 / ε dwarf the rest
    for mask in [present, ~present] if dtype.itemsize > 2 else [present]:
        (gradient,) = torch.autograd.grad(actual, counts, mask.to(actual), retain_graph=True)
        assert_near(gradient, torch.autograd.grad(expected, exact, mask.double(), retain_graph=True)[0])


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16,) * 3,
        (torch.bfloat16,) * 3,
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float16, torch.float64),
    ],
    ids=["fp16", "bf16", "autocast", "mixed"],
)
def test_half_and_mixed_dtypes(batch, dtypes):
    *floats, target = batch(70, 40, 6)
    inputs = [x.detach().to(dtype).requires_grad_() for x, dtype in zip(floats, dtypes, strict=True)] + [target]
    for case, (_, count, _) in CASES.items():
        value, *gradients = assert_matches(case, inputs)
        assert value.dtype == (torch.float64 if torch.float64 in dtypes[:count] else torch.float32)
        assert tuple(gradient.dtype for gradient in gradients) == dtypes[:count]


def test_loss_scale_saves_small_half_gradients(batch):
    inputs = batch(40, 16, 4, torch.float16)
    exact, tiny = to_float64(inputs), LossWeights(0.0, 0.0, 0.0, 0.0, 1e-7)
    (actual,) = torch.autograd.grad(rckernels.prototype_loss(*inputs, tiny) * 2**24, inputs[0])
    assert_near(actual, torch.autograd.grad(definition.prototype_loss(*exact, tiny) * 2**24, exact[0])[0])


def test_autocast_changes_only_the_triton_losses(batch, backend, device):
    inputs = batch(40, 24, 5, torch.float32)
    for case in CASES:
        with torch.autocast(device.type, torch.bfloat16):
            actual = compute_results(case, inputs)
        is_rounded = backend in ("cuda", "interpreter") and CASES[case][0].endswith("loss")
        assert all(map(torch.equal, actual, compute_results(case, inputs))) != is_rounded


@pytest.mark.parametrize("shape", [(70, 32, 9), (67, 40, 133)], ids=str)
@pytest.mark.parametrize("has_outlier", [False, True])
def test_features_far_from_origin_keep_precision(batch, shape, has_outlier):
    z, prototypes, radii, target = batch(*shape, torch.float32)
    z, prototypes = (100 + 0.1 * x.detach() for x in (z, prototypes))
    if has_outlier:
        prototypes[4] = 0
    exact = (z.double()[:, None] - prototypes.double()).square().sum(2)
    distance = rckernels.squared_distance(z, prototypes)
    torch.testing.assert_close(distance.double(), exact, rtol=1e-5, atol=1e-7)
    assert torch.equal(distance.argmin(1), exact.argmin(1))
    if not has_outlier:
        inputs = *(x.requires_grad_() for x in (z, prototypes, 0.01 * radii.detach())), target
        assert_matches("confusion", inputs)
        assert_matches("loss", inputs, scale=3200.0, weights=WEIGHTS._replace(discreteness=0.0))


@pytest.mark.parametrize("class_count", [2, 3, 4, 30])
@pytest.mark.parametrize("value", [1e18, torch.inf, torch.nan])
def test_corrupt_prototype_leaves_other_distances_exact(batch, class_count, value):
    z, prototypes = (x.detach() for x in batch(9, 12, class_count, torch.float32)[:2])
    exact = (z.double()[:, None] - prototypes.double()).square().sum(2)
    prototypes[1, 3] = value
    intact = torch.arange(class_count) != 1
    actual = rckernels.squared_distance(z, prototypes).double()
    torch.testing.assert_close(actual[:, intact], exact[:, intact], rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(70, 20, 6), (300, 24, 9), (40, 24, 140)], ids=str)
def test_class_weights_match_definition(batch, shape):
    inputs = batch(*shape, torch.float32)
    class_weights = torch.linspace(0, 0.01, shape[2])
    actual = compute_results("loss", inputs, class_weights=class_weights.to(inputs[0].device), weights=WEIGHTS)
    expected = compute_results("loss", to_float64(inputs), definition, class_weights=class_weights, weights=WEIGHTS)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "expanded"])
def test_strides(batch, layout):
    def change_layout(x):
        if layout == "transposed":
            return x.t().contiguous().t()
        return torch.stack([x + 1, x], -1)[..., 1] if layout == "sliced" else x[:1].expand(x.shape)

    inputs = [change_layout(x) for x in batch(37, 21, 5)]
    for case in CASES:
        assert_matches(case, inputs)


def test_incoming_gradient_may_be_strided_and_is_unchanged(batch):
    inputs = batch(20, 9, 5)
    exact = to_float64(inputs)
    for case in ("distance", "relu", "confusion"):
        value, expected = call_op(case, inputs), call_op(case, exact, definition)
        transposed = torch.arange(value.numel()).to(value).view(value.shape[::-1]).T
        for grad in (transposed, transposed[:1].expand(value.shape), transposed.contiguous()):
            before = grad.clone()
            (actual,) = torch.autograd.grad(value, inputs[0], grad, retain_graph=True)
            assert_near(actual, torch.autograd.grad(expected, exact[0], before.cpu(), retain_graph=True)[0])
            assert torch.equal(grad, before)


@pytest.mark.parametrize("learned", range(3))
def test_frozen_inputs(batch, learned):
    inputs = [x.detach().requires_grad_(i == learned) for i, x in enumerate(batch(70, 20, 5))]
    for case in ("relu", "confusion", "tuned"):
        assert_matches(case, inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(batch, mode):
    inputs = batch(70, 20, 5)
    for case in CASES:
        with mode():
            value = call_op(case, inputs)
        assert not value.requires_grad
        assert_near(value, call_op(case, to_float64(inputs), definition))


@pytest.mark.parametrize("ignore_index", [-100, -1, 2, 255])
def test_ignored_rows_are_excluded(batch, ignore_index):
    z, prototypes, radii, target = batch(40, 12, 5)
    target = target.where(target >= 0, ignore_index)
    kept = target != ignore_index
    for case in LABELED:
        value, of_z, *_ = assert_matches(case, (z, prototypes, radii, target), ignore_index=ignore_index)
        assert_near(value, call_op(case, (z[kept], prototypes, radii, target[kept])))
        assert not of_z[~kept].any()


def test_every_row_ignored(batch):
    *floats, target = batch(10, 6, 3)
    for case in LABELED:
        assert_matches(case, (*floats, torch.full_like(target, -100)))


@pytest.mark.parametrize("shape", [(2, 19, 70), (70, 19, 3), (67, 130, 200)], ids=str)
def test_nearest_prototype_matches_differences(batch, shape):
    z, prototypes = (1000 + x.detach() for x in batch(*shape, torch.float32)[:2])
    prototypes[-1] = prototypes[1] = z[0]  # a tie goes to the lower index
    expected = (z.double()[:, None] - prototypes.double()).square().sum(2).cpu().min(1)
    distances, indices = rckernels.nearest_prototype(z, prototypes)
    assert indices.tolist() == expected.indices.tolist()
    torch.testing.assert_close(distances.double().cpu(), expected.values, rtol=1e-6, atol=0)
    assert rckernels.nearest_prototype(z[None], prototypes)[1].tolist() == [indices.tolist()]


def test_distance_is_never_negative(batch):
    prototypes = 100 + batch(1, 50, 64, torch.float32)[1]
    assert rckernels.squared_distance(prototypes, prototypes).min() >= 0


def test_far_rows_do_not_overflow_the_softmax(batch):
    z, *rest = batch(30, 16, 5, torch.float32)
    assert_matches("loss", (z * 40, *rest), scale=1000.0)


@pytest.mark.parametrize(("corrupted", "index"), [(0, (1, 2)), (0, (3, 0)), (0, (69, 8)), (1, (2, 4)), (2, 1)])
def test_nan_in_gives_nan_out(batch, corrupted, index):
    inputs = batch(70, 9, 4, torch.float32)
    inputs[corrupted].detach()[index] = torch.nan
    for case, (_, count, _) in CASES.items():
        value, *gradients = compute_results(case, inputs)
        assert torch.equal(value.isnan().cpu(), call_op(case, to_float64(inputs), definition).isnan())
        if corrupted < count:
            assert value.isnan().any()
            assert gradients[corrupted][index].isnan()


def test_nan_count_gives_a_nan_criterion(device):
    counts = torch.ones(4, 5, device=device).fill_diagonal_(torch.nan)
    assert rckernels.shannon_criterion(counts).isnan().tolist() == [True, True, True, True, False]


def test_infinite_feature_gives_no_finite_loss(batch):
    for infinity in (torch.inf, -torch.inf):
        inputs = batch(20, 9, 4, torch.float32)
        inputs[0].detach()[1, 2] = infinity
        assert not call_op("loss", inputs).isfinite()


def test_results_repeat(batch):
    inputs = batch(200, 40, 30, torch.float32)
    for case in CASES:
        assert all(map(torch.equal, compute_results(case, inputs), compute_results(case, inputs)))


def test_backward_twice_and_a_loss_changed_in_place(batch):
    inputs = batch(20, 8, 3)
    exact = to_float64(inputs)
    loss = call_op("tuned", inputs)
    loss *= 3
    for _ in range(2):
        torch.autograd.grad(loss, inputs[0], retain_graph=True)[0].zero_()
        loss.backward(retain_graph=True)
    (6 * call_op("tuned", exact, definition)).backward()
    for actual, expected in zip(inputs[:3], exact, strict=False):
        assert_near(actual.grad, expected.grad)


def test_checkpointing(batch):
    inputs = batch(20, 8, 3)
    loss = torch.utils.checkpoint.checkpoint(rckernels.prototype_loss, *inputs, use_reentrant=False)
    assert_near(torch.autograd.grad(loss, inputs[0])[0], torch.autograd.grad(call_op("loss", inputs), inputs[0])[0])


@pytest.mark.parametrize("case", CASES)
def test_first_and_second_derivatives_against_finite_differences(batch, case):
    inputs = batch(9, 4, 3)
    more = {"straight_through": False} if case == "tuned" else {}
    floats = inputs[: min(3, CASES[case][1])]

    def function(*floats):
        return call_op(case, (*floats, inputs[3]), **more)

    assert torch.autograd.gradcheck(function, floats, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, floats, fast_mode=True)


def test_criterion_against_finite_differences(device):
    counts = torch.tensor([[9.0, 2.0], [1.0, 3.0], [2.0, 5.0], [20.0, 9.0]], dtype=torch.float64, device=device)
    assert torch.autograd.gradcheck(rckernels.shannon_criterion, counts.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(rckernels.shannon_criterion, counts, fast_mode=True)


def test_second_derivative_when_the_prototypes_are_made_from_z(batch):
    z, _, radii, target = batch(9, 4, 3)

    def curvature(implementation):
        (slope,) = torch.autograd.grad(
            implementation.prototype_loss(z, 0.9 * z[:3], radii, target), z, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), z)[0]

    assert_near(curvature(rckernels), curvature(definition))


def test_apply_takes_the_same_positional_arguments(batch):
    inputs = batch(20, 8, 3)
    counts = rckernels.soft_confusion(*inputs)
    assert torch.equal(rckernels.ShannonCriterion.apply(counts), rckernels.shannon_criterion(counts))
    for name, count, keywords in CASES.values():
        if not keywords and name != "nearest_prototype":
            actual = getattr(rckernels, name.title().replace("_", "")).apply(*inputs[:count])
            expected = getattr(rckernels, name)(*inputs[:count])
            assert torch.equal(actual, expected)
            assert torch.equal(*(torch.autograd.grad(x.sum(), inputs[0])[0] for x in (actual, expected)))

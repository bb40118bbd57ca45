from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rcmodel.attacks import cma_es, fgsm, parse_epsilon, pgd
from rcmodel.errors import InputError


@pytest.mark.parametrize(("text", "value"), [("3/255", 3 / 255), (" 0.5 / 255", 0.5 / 255), ("1e-2", 0.01), ("0", 0)])
def test_epsilon_is_parsed(text, value):
    assert parse_epsilon(text) == value


@pytest.mark.parametrize("text", ["1", "3", "10"])
def test_epsilon_without_denominator_suggests_fraction(text):
    with pytest.raises(InputError, match=f"write {text}/255"):
        parse_epsilon(text)


@pytest.mark.parametrize("text", ["", "x", "3/0", "-1/255", "nan", "inf", "256/255", "1/2/3", "3/", "0,01"])
def test_invalid_epsilon_text_is_refused(text):
    with pytest.raises(InputError, match="3/255"):
        parse_epsilon(text)


@given(st.text("0123456789/.-e "))
def test_any_text_gives_an_epsilon_or_a_message(text):
    try:
        assert 0 <= parse_epsilon(text) <= 1
    except InputError as error:
        assert repr(text) in str(error)


def test_parse_epsilon_does_not_import_torch(python):
    code = "import sys; from rcmodel.attacks import parse_epsilon; print('torch' in sys.modules)"
    assert python("-c", code).strip() == "False"


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("images", lambda x: x * 255, "divide 0-255 images by 255"),
        ("images", lambda x: (x * 255).byte(), "torch.uint8"),
        ("images", lambda x: x - 0.5, "normalisation"),
        ("images", lambda x: x.where(x > 0.1, torch.nan), "NaN"),
        ("images", lambda x: x[0], r"image\[None\]"),
        ("images", lambda x: x.numpy(), "ndarray"),
        ("images", torch.utils.data.DataLoader, "DataLoader; attack each of its batches"),
        ("labels", lambda y: y[1:], r"shape \[15\]"),
        ("labels", lambda y: y.float(), "float32"),
        ("labels", lambda y: torch.nn.functional.one_hot(y), "one class index"),
        ("labels", lambda y: y * 0 - 1, "label -1"),
        ("labels", lambda y: y * 0 + 5, "5 classes"),
        ("labels", lambda y: ["cat"] * 16, "not an array of numbers"),
        ("epsilon", lambda _: 3, "pass 3 / 255"),
        ("epsilon", lambda _: -0.1, "got -0.1"),
        ("epsilon", lambda _: float("nan"), "got nan"),
        ("epsilon", lambda _: [0.1, 0.1], "each of the 16"),
        ("epsilon", lambda _: "3/255", "such as 3 / 255"),
        ("module", lambda model: model.forward, "torch.nn.Module"),
        ("batch_size", lambda _: 0, "batch_size must .* got 0"),
        ("seed", lambda _: 0.5, "seed must .* got 0.5"),
    ],
)
def test_invalid_argument_error_names_the_cause(attack, create_problem, name, corrupt, message):
    arguments = dict(zip(("module", "images", "labels"), create_problem(), strict=True))
    with pytest.raises(InputError, match=message):
        attack(**{**arguments, name: corrupt(arguments.get(name))})


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (pgd, {"steps": 0}, "steps must .* got 0"),
        (pgd, {"restarts": 1.5}, "restarts must .* got 1.5"),
        (cma_es, {"queries": 1}, "queries must .* got 1"),
        (cma_es, {"pixels": 0}, "pixels must .* got 0"),
        (cma_es, {"pixels": 1, "tiles": 2}, "both"),
    ],
)
def test_invalid_option_error_names_the_option(create_problem, function, options, message):
    with pytest.raises(InputError, match=message):
        function(*create_problem(), **options)


def test_full_covariance_dimension_is_limited(create_problem):
    with pytest.raises(InputError, match=r"at most 512 .* 768"):
        cma_es(*create_problem(1, shape=(3, 16, 16)), tiles=16, full_covariance=True)


@pytest.mark.parametrize("output", [lambda z: z[None], lambda z: z.argmax(1), lambda z: (z, z), lambda z: {"boxes": z}])
def test_output_without_logits_is_refused(attack, create_problem, wrap_model, output):
    model, images, labels = create_problem()
    with pytest.raises(InputError, match=r"return logits \[16, classes\]"):
        attack(wrap_model(model, lambda inner, x: output(inner(x))), images, labels)


@pytest.mark.parametrize("output", [lambda z: SimpleNamespace(logits=z), lambda z: {"logits": z}])
def test_output_object_gives_same_result_as_its_logits(attack, create_problem, wrap_model, output):
    model, images, labels = create_problem()
    result = attack(wrap_model(model, lambda inner, x: output(inner(x))), images, labels, 0.02)
    assert torch.equal(result.images, attack(model, images, labels, 0.02).images)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_single_logit_model_is_attacked_to_its_exact_margin(create_problem, compute_min_margin, wrap_model, shape):
    model, images, labels = create_problem(64, class_count=2, linear=True)
    result = pgd(wrap_model(model, lambda inner, x: inner(x).diff().view(shape)), images, labels, 0.012, seed=0)
    assert 0 < result.accuracy < 1 and torch.equal(result.success, compute_min_margin(model, images, labels, 0.012) < 0)


def test_single_probability_is_refused(attack, create_problem, wrap_model):
    model, images, labels = create_problem(class_count=2)
    with pytest.raises(InputError, match="remove its final sigmoid"):
        attack(wrap_model(model, lambda inner, x: inner(x).diff().sigmoid()), images, labels)


@pytest.mark.parametrize("function", [fgsm, pgd])
@pytest.mark.parametrize("detach", [lambda m, x: m(x.detach()), lambda m, x: m(x).detach()])
def test_missing_gradient_error_suggests_cma_es(create_problem, wrap_model, function, detach):
    model, images, labels = create_problem()
    with pytest.raises(InputError, match="cma_es"):
        function(wrap_model(model, detach), images, labels)
    assert cma_es(wrap_model(model, detach), images, labels, 0.1, queries=50, seed=0).success.any()


def test_quantization_that_exceeds_the_bound_is_refused(create_problem):
    model, images, labels = create_problem()
    unquantized_images = torch.full_like(images, 100.5 / 255)
    with pytest.raises(InputError, match="no 8-bit image"):
        pgd(model, unquantized_images, labels, 0.25 / 255, quantize=True)
    with pytest.raises(InputError, match="more pixels"):
        cma_es(model, unquantized_images, labels, pixels=1, quantize=True)


def test_numpy_labels_and_broadcast_epsilon_give_same_result(create_problem):
    model, images, labels = create_problem()
    expected = pgd(model, images, labels, 0.01, seed=1).images
    for equivalent_labels in (labels.tolist(), labels.byte(), labels.numpy().astype(np.int32)):
        assert torch.equal(
            pgd(model, images, equivalent_labels, np.full((16, 1, 1, 1), 0.01), seed=np.int64(1)).images, expected
        )

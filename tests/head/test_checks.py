import pytest
import torch

import rckernels

GOOD = {"z": torch.rand(6, 4), "prototypes": torch.rand(3, 4), "radii": torch.ones(3), "target": torch.arange(6) % 3}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": torch.rand(6, 5)}, ValueError, r"z has shape \[6, 5\] and prototypes \[3, 4\]"),
        ({"z": torch.rand(4)}, ValueError, r"pass \[B, N\]"),
        ({"prototypes": torch.rand(1, 4, 4)}, ValueError, r"prototypes \[1, 4, 4\]"),
        ({"z": GOOD["z"].numpy()}, TypeError, "z is a ndarray"),
        ({"z": GOOD["z"].long()}, TypeError, "z is a torch.int64 tensor"),
        ({"prototypes": GOOD["prototypes"].cfloat()}, TypeError, "prototypes is a torch.complex64"),
        ({"target": None}, TypeError, "target is a NoneType"),
        ({"radii": 0.3}, TypeError, "radii is a float"),
        ({"radii": torch.ones(3, 1)}, ValueError, r"radii has shape \[3, 1\]: pass \[3\]"),
        ({"target": GOOD["target"].bool()}, TypeError, "target is a torch.bool tensor: pass class indices"),
        ({"target": GOOD["target"].float()}, ValueError, r"integer class indices, or .* of shape \[6, 3\]"),
        ({"z": torch.rand(2, 3, 4)}, ValueError, r"target has shape \[6\]: pass \[2, 3\]"),
        ({"class_weights": [1.0] * 3}, TypeError, "class_weights is a list"),
        ({"class_weights": torch.ones(4)}, ValueError, r"class_weights has shape \[4\]: pass \[3\]"),
        ({"class_weights": torch.ones(3, requires_grad=True)}, ValueError, "would get none"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ({"target": GOOD["target"][:5]}, ValueError, r"target has shape \[5\]: pass \[6\]"),
        ({"z": torch.rand(6, 0), "prototypes": torch.rand(3, 0)}, ValueError, "at least one feature"),
        ({"prototypes": torch.rand(0, 4), "radii": torch.rand(0)}, ValueError, "at least one class"),
        *(({name: GOOD[name].to("meta")}, ValueError, f"{name} is on meta and z on cpu") for name in list(GOOD)[1:]),
        ({"weights": (1, 1)}, TypeError, "pass rckernels.LossWeights"),
        ({"scale": torch.tensor(3.0, requires_grad=True)}, TypeError, "no gradient"),
        ({"scale": -1.0}, ValueError, "scale is -1.0"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"group": "world"}, TypeError, "group is 'world'"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        rckernels.prototype_loss(**{**GOOD, **change})


def test_every_op_checks_its_shapes():
    z, prototypes, radii, target = GOOD.values()
    for op, arguments in [
        (rckernels.squared_distance, (z, prototypes.T)),
        (rckernels.nearest_prototype, (z, prototypes[:0])),
        (rckernels.membership, (z, prototypes, radii[:2])),
        (rckernels.soft_confusion, (z, prototypes, radii, target[:2])),
        (rckernels.shannon_criterion, (prototypes,)),
        (rckernels.information_loss, (z, prototypes, radii, target[:2])),
    ]:
        with pytest.raises(ValueError, match="has shape"):
            op(*arguments)


@pytest.mark.parametrize("label", [3, -1, 2**32, -(2**62)])
@pytest.mark.parametrize("op", ["soft_confusion", "information_loss", "prototype_loss"])
def test_bad_label_is_named_at_once_on_the_cpu(batch, device, op, label):
    if device.type != "cpu":
        pytest.skip("on CUDA the error comes later, so as not to stall the stream")
    inputs = batch(70, 4, 3)
    inputs[3][66] = label
    with pytest.raises(IndexError, match=f"label {label}: pass labels from 0 to 2"):
        getattr(rckernels, op)(*inputs)


@pytest.mark.parametrize("radius", [0.0, -0.3])
@pytest.mark.parametrize("op", ["membership", "soft_confusion", "information_loss", "prototype_loss"])
def test_non_positive_radius_raises_on_cpu(batch, device, op, radius):
    if device.type != "cpu":
        pytest.skip("on CUDA the error comes later, so as not to stall the stream")
    inputs = batch(70, 4, 3, torch.float32)
    inputs[2].detach()[1] = radius
    with pytest.raises(ValueError, match=r"radii\[1\] is not positive"):
        getattr(rckernels, op)(*inputs[: 3 if op == "membership" else 4])


def test_input_changed_before_backward_is_refused(make_batch):
    inputs = make_batch(6, 4, 3)
    distance = rckernels.squared_distance(*inputs[:2])
    inputs[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        distance.sum().backward()


def test_another_device_gets_the_definition(make_batch):
    inputs = make_batch(6, 4, 3, device="meta")
    rckernels.prototype_loss(*inputs).backward()
    assert inputs[1].grad.is_meta
    assert inputs[1].grad.shape == (3, 4)

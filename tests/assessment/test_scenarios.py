"""The conformance suites: every scenario under every recovery, and every corruption."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from rcmodel import InputError
from rcmodel.assessment import CORRUPTIONS, SCENARIOS, stress
from rcmodel.assessment.adapters.fine_tuning import FineTuningAdapter
from rcmodel.assessment.adapters.model_adapters import RuntimeAdapter, StaticModelAdapter
from rcmodel.assessment.runner.trial_plan import TrialPlan
from rcmodel.assessment.scenarios.corruptions import SEVERITIES, apply_transform, blur_images
from rcmodel.io.json_conversion import format_json
from rcmodel.io.tensor_file import compute_checksum

RECOVERIES = ["runtime", "fine-tune", "guard", "none"]


@pytest.mark.parametrize("recovery", RECOVERIES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_conforms(name, recovery, prototype_system, linear_system, split, small_sizes, monkeypatch):
    system = prototype_system if recovery == "runtime" else replace(linear_system, recovery=recovery)
    scenario, weights, rng_state = SCENARIOS[name], compute_checksum(system.model.state_dict()), torch.get_rng_state()
    scored, streamed = set(), set()

    def record_images(owner, method_name, seen, select):
        method = getattr(owner, method_name)

        def wrapper(self, argument, *more):
            seen.update(image.numpy().tobytes() for image in select(argument))
            return method(self, argument, *more)

        monkeypatch.setattr(owner, method_name, wrapper)

    for adapter_type in (RuntimeAdapter, StaticModelAdapter):
        record_images(adapter_type, "get_answers", scored, list)
    for adapter_type in (RuntimeAdapter, FineTuningAdapter):
        record_images(adapter_type, "process_batch", streamed, lambda batch: [*batch.unlabeled, *batch.labeled])
    job = TrialPlan({name: scenario}, system, split, small_sizes, 3).create_jobs()[f"{name}.3"]
    trial = job.run()

    assert scored and bool(streamed) == system.can_learn and not scored & streamed
    assert compute_checksum(system.model.state_dict()) == weights and torch.equal(torch.get_rng_state(), rng_state)
    assert trial.iterations == sorted(trial.iterations)
    assert trial.iterations[-1] == scenario.period_count * (small_sizes.calm + small_sizes.control)
    assert trial.label_counts[-1] == trial.iterations[-1] * round(scenario.labeled_fraction * small_sizes.batch)
    assert len(trial.disturbances) == len(trial.get_periods()) == scenario.period_count
    assert torch.tensor([trial.accuracy, trial.criterion]).shape == (2, len(trial.iterations), 3)
    assert all(0 <= value <= 1 for row in trial.accuracy + trial.criterion for value in row)
    assert trial.baseline_accuracy[0] > 0.75
    for period, image_means in zip(trial.get_periods(), trial.image_scores["mean"], strict=True):
        assert np.nanmean(image_means[0]) == pytest.approx(period.mean_accuracy)
    if recovery != "runtime":
        assert format_json(replace(job.run(), seconds=[])) == format_json(replace(trial, seconds=[]))
    if not system.can_learn:
        accuracy = trial.accuracy[trial.starts[0] : trial.stops[0]]
        assert accuracy == [accuracy[0]] * (small_sizes.control + 1)
        assert bool(trial.events) == (recovery == "guard" and scenario.has_faults)
        if name in ("fgsm", "pgd", "exchange", "new-classes", "several", "blur"):
            assert accuracy[0][0] < trial.baseline_accuracy[0]


@pytest.fixture(scope="module")
def photograph():
    from sklearn.datasets import load_sample_image

    return torch.tensor(load_sample_image("china.jpg")[::4, ::4]).permute(2, 0, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_conforms(name, device, photograph):
    pixels, rng_state = photograph.expand(4, -1, -1, -1).clone().to(device), torch.get_rng_state()

    def corrupt(images, severity):
        return apply_transform(lambda floats: CORRUPTIONS[name](floats, severity), images, seed=1)

    errors = [(corrupt(pixels, severity).float() - pixels).abs().mean().item() for severity in SEVERITIES]
    assert errors[0] > 0 and errors == sorted(set(errors))
    assert torch.equal(corrupt(pixels, 3), corrupt(pixels, 3)) and torch.equal(pixels[0].cpu(), photograph)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert corrupt(pixels[:1, :, :1, :2], 5).shape == (1, 3, 1, 2)


def test_blurs_and_jpeg_match_scipy_and_pillow(photograph):
    images = photograph[None] / 255
    expected = ndimage.gaussian_filter(images.numpy(), 2, mode="mirror", radius=5, axes=(2, 3))
    assert blur_images(images, 2).numpy() == pytest.approx(expected, abs=1e-5)
    expected = ndimage.uniform_filter1d(images.numpy(), 7, axis=3, mode="nearest")
    assert CORRUPTIONS["motion-blur"](images, 3).numpy() == pytest.approx(expected, abs=1e-5)
    Image.fromarray(photograph.permute(1, 2, 0).numpy()).save(buffer := io.BytesIO(), "jpeg", quality=25)
    actual = 255 * CORRUPTIONS["jpeg"](images, 3)[0].permute(1, 2, 0).numpy()
    assert np.abs(actual - np.asarray(Image.open(buffer))).mean() < 1


@pytest.mark.parametrize("transform", [lambda x: 255 * x, lambda x: x[:, :1], lambda x: x.numpy(), lambda x: x / 0 * 0])
def test_invalid_transform_output_is_refused(transform, photograph):
    with pytest.raises(InputError, match=r"must return floats in \[0, 1\] of shape \[1, 3, 107, 160\]"):
        apply_transform(transform, photograph[None], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("recovery", RECOVERIES)
def test_stress_on_a_gpu(recovery, prototype_system, linear_model, unseen_digits, small_sizes, tmp_path):
    model = copy.deepcopy(prototype_system.model if recovery == "runtime" else linear_model).cuda()
    results = stress(model, unseen_digits, tmp_path, recovery=recovery, sizes=replace(small_sizes, flips=180))
    scenarios = {scenario.name: scenario for scenario in results.scenarios}
    assert len(scenarios) == len(results.corruptions) == 9 and results.accuracy > 0.75
    assert scenarios["exchange"].levels[0].depth.value > 0.1
    assert scenarios["faults-0.5"].guarded.resilience.value == 1
    assert results.hardware.guard.diagnostic_coverage.value == 1 and results.hardware.activations
    assert results.sensitivity.bits and results.failure_record and results.examples

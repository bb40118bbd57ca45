import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from rcmodel.assessment import HardwareProfile, stress
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.measurements import fault_campaigns
from rcmodel.assessment.measurements.fault_campaigns import GuardCampaign, MemoryCampaign, Stratum
from rcmodel.assessment.measurements.fault_sensitivity import (
    FaultSensitivity,
    SensitivityRow,
    find_most_sensitive,
    run_sensitivity_campaigns,
)
from rcmodel.assessment.measurements.hardware_metrics import compute_hardware_metrics
from rcmodel.assessment.measurements.reliability_study import run_reliability_study
from rcmodel.assessment.scenarios.stream_simulator import StreamSimulator
from rcmodel.faults import GuardReport, WeightGuard
from rcmodel.proportions import estimate_proportion


def erase_from_severity_three(images, severity):
    return images * (severity < 3)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({}, 3), ({"min_accuracy": 0.5}, 3), ({"max_silent_error": 0.99}, None), ({"min_accuracy": 0.999}, 0)],
)
def test_sweep_finds_the_severity_that_breaks_a_limit(limits, expected, linear_model, unseen_digits, skip_except):
    options = {"corruptions": [erase_from_severity_three], "skip": skip_except("corruptions"), **limits}
    results = stress(linear_model, unseen_digits, **options)
    (sweep,) = results.corruptions
    assert sweep.name == "erase_from_severity_three" and sweep.breaking_severity == sweep.confirmed_severity == expected
    # A black image gets the logits 0, and so the first class.
    labels = [image.label for image in results.baseline.images[:400]]
    assert sweep.severities[5].accuracy.value == labels.count(linear_model.classes[0]) / 400
    assert sweep.severities[5].silent_error.value == pytest.approx(1 - sweep.severities[5].accuracy.value)
    assert sweep.loss_severity == 3
    assert sweep.severities[0].correct == sweep.severities[2].correct


def test_hardware_rates_match_a_manual_calculation():
    harmless = Stratum(0.96, [0.0] * 1000, [0.0] * 1000, [1] * 1000)
    weights = MemoryCampaign(400_000_000, 32, [harmless, Stratum(0.04, [1.0, 0.0] * 50, [0.0] * 100, [1] * 100)])
    activations = MemoryCampaign(5_000_000, 4, [Stratum(1.0, [1.0, 0.0], [0.0, 1.0], [1, 3])])
    profile = HardwareProfile(fit_per_mbit=500, images_per_second=10, reload_hours=2)
    metrics = compute_hardware_metrics(profile, weights, activations, GuardCampaign([True] * 1000, 0.001))
    assert metrics.weights.upset_fit == 200_000 and metrics.weights.margin == pytest.approx(0.03, abs=1e-4)
    # 2e-4 upsets an hour, each changing 2% of the 36,000 answers in the mean hour until a reload.
    assert metrics.weights.silent_answers_per_hour.value == pytest.approx(2e-4 * 0.02 * 36_000)
    assert metrics.activations.silent_answers_per_hour.value == pytest.approx(2.5e-6 * 0.25)
    coverage, guarded = metrics.guard.diagnostic_coverage, metrics.guard.silent_answers_per_hour
    assert coverage.low == pytest.approx(0.025 ** (1 / 1000)) and guarded.value == pytest.approx(2e-4 * 0.02)
    assert guarded.high == pytest.approx(2e-4 * metrics.weights.silent.high * (1 + 35_999 * (1 - coverage.low)))
    assert metrics.guard.detection_latency_seconds == 0.1


def test_weight_campaign_interval_contains_the_exhaustive_result(loaded_images, linear_system, small_sizes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10)).eval().requires_grad_(False)
    images, changed = loaded_images[0].read_pixels(100) / 255, []
    clean = model(images).argmax(1)
    for words in (tensor.view(-1).view(torch.int32) for tensor in model.parameters()):
        for index in range(len(words)):
            for mask in (*(1 << bit for bit in range(31)), -(1 << 31)):
                words[index] ^= mask
                logits = model(images)
                changed.append((logits.isfinite().all(1) & (logits.argmax(1) != clean)).float().mean().item())
                words[index] ^= mask
    system, sizes = System(model, linear_system.hierarchy, "none"), replace(small_sizes, flips=400)
    campaign = fault_campaigns.run_weight_campaign(system, loaded_images[0], sizes, 0)
    estimate = compute_hardware_metrics(HardwareProfile(), campaign, None, GuardCampaign([], None)).weights.silent
    assert campaign.bit_count == len(changed) and estimate.count == 500
    assert 0 < estimate.low < sum(changed) / len(changed) < estimate.high
    activations = fault_campaigns.run_activation_campaign(system, loaded_images[0], small_sizes, 0)
    assert activations.bit_count == 2 * 10 * 32 and activations.strata[0].weights == [10 * 32] * small_sizes.flips


def test_diagnostic_coverage_does_not_trust_the_guards_report(linear_system, small_sizes, monkeypatch):
    assert fault_campaigns.run_guard_campaign(linear_system, small_sizes, 0).restored == [True] * 20
    monkeypatch.setattr(WeightGuard, "repair", lambda _: GuardReport(repaired={"1.weight": 1}))
    assert fault_campaigns.run_guard_campaign(linear_system, small_sizes, 0).restored == [False] * 20


def test_sensitivity_has_enough_flips_per_row_or_no_rows(prototype_system, loaded_images, small_sizes):
    def measure(flip_count):
        sizes = replace(small_sizes, flips=flip_count)
        return FaultSensitivity.from_outcomes(run_sensitivity_campaigns(prototype_system, loaded_images[0], sizes, 0))

    assert measure(64) == FaultSensitivity([], [])
    sensitivity = measure(180)
    assert [row.changed.count for row in sensitivity.bits + sensitivity.layers] == [30] * 6
    assert find_most_sensitive(sensitivity.bits).name == "Highest exponent bit (30)"


def test_rows_with_overlapping_intervals_are_not_ranked():
    rows = [SensitivityRow(str(count), estimate_proportion([1] * count + [0] * (30 - count))) for count in (0, 3, 9)]
    assert find_most_sensitive(rows) is None


def test_reliability_study_scores_each_duplicate_group_once(linear_system, split, small_sizes, monkeypatch):
    paired, scored = replace(split, scoring_groups=torch.arange(len(split.scoring_groups)) // 2), []
    score_images = StreamSimulator.score_images
    monkeypatch.setattr(StreamSimulator, "score_images", lambda self, i: scored.append(i) or score_images(self, i))
    record = run_reliability_study(linear_system, paired, small_sizes, 0)
    groups = paired.scoring_groups[torch.cat(scored)]
    assert len(groups.unique()) == len(groups) == record.ends[-1] == 50 and len(record.ends) == 10


class NeedsNormalization(nn.Module):
    """Equals `model` only on images with ImageNet normalisation."""

    def __init__(self, model):
        super().__init__()
        self.model, self.classes = copy.deepcopy(model), model.classes

    def forward(self, images):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        return self.model(images * std + mean)


def test_wrong_normalization_is_reported(linear_model, unseen_digits, skip_except):
    model = NeedsNormalization(linear_model)
    warning = stress(model, unseen_digits, skip=skip_except()).warnings[-1]
    assert "far better with ImageNet normalisation" in warning and "--mean 0.485,0.456,0.406 --std 0.229," in warning
    results = stress(model, unseen_digits, skip=skip_except(), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    assert not results.warnings and results.accuracy == stress(linear_model, unseen_digits, skip=skip_except()).accuracy


def test_wrong_class_order_is_reported(linear_model, unseen_digits, skip_except):
    classes = linear_model.classes
    warnings = stress(linear_model, unseen_digits, skip=skip_except(), classes=[*classes[1:], classes[0]]).warnings
    assert "near chance" in warnings[0] and f"--classes {','.join(classes)}." in warnings[-1]

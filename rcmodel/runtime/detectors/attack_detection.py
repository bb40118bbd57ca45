"""Detection of an adversarial attack.

An attack is fitted to exact pixel positions, so a small translation partly undoes it and raises the label margins.
Drift and shift do not have that effect, but labeling only uncertain images does, so a second condition is required:
either the predictions lose far more margin than on clean images (a strong attack), or the unselected stream becomes
more confident after the translation (a weak one).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcmodel.data import to_float
from rcmodel.runtime.detectors.label_window import LabelWindow
from rcmodel.runtime.detectors.protocol import Batch, Detection, Detector
from rcmodel.runtime.model_comparison import Comparison, compute_correct_mask, compute_margins
from rcmodel.runtime.randomization import randomize_images
from rcmodel.runtime.samples import (
    Samples,
    UnlabeledSample,
    drop_near_duplicates,
    select_balanced,
    split_samples,
    stack_labels,
    stack_pixels,
)
from rcmodel.runtime.versions import ModelVersion

MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 16, 128
FRAGILE_FRACTION, FRAGILE_NULL_RATE = 0.1, 0.13  # of clean images; the second allows for the quantile's error
SIGNIFICANCE_LEVEL = 0.00135  # three standard deviations
MAX_RANDOMIZATION_COST = 0.01  # in accuracy, beyond sampling error
ALERT_SAMPLE_COUNT = 512  # labeled samples with no evidence of an attack, after which its alert ends


class AttackDetector(Detector):
    """A detection has the stage "new" when an alert starts, "persistent" if errors continue despite it, or None.

    The test needs a forward pass, so it runs only if errors are elevated, and its result is reused for a while.
    """

    name, STORED_KEYS = "attack", "start last_test is_attacked is_randomized attack_start alert_start alert_end"
    last_test, is_attacked, is_randomized = -(1 << 30), False, False
    attack_start, alert_start, alert_end = 0, 0, 0  # sequence numbers. `alert_end` is 0 if there is no alert

    def update(self, batch: Batch) -> list[Detection]:
        window, now, stage = batch.window, batch.next_sequence_number, None
        self.alert_end = self.alert_end if now < self.alert_end else 0
        # An attacker who adapts to the randomization passes the translation test, but still causes errors.
        if self.alert_end and window.has_excess_errors(since := max(self.alert_start, now - MAX_SAMPLE_COUNT)):
            stage, self.alert_end = "persistent", now + ALERT_SAMPLE_COUNT
        elif (start := _find_suspect_start(window)) is None:
            return []
        elif self._run_test_if_due(batch, since := start):
            if not self.alert_end:
                self.start_alert(batch.version, batch.samples, since, now)
                stage = "new" if self.is_randomized and not batch.is_complete else "persistent"
            self.alert_end = now + ALERT_SAMPLE_COUNT
        elif not self.is_attacked:
            return []
        recent = _select_samples(batch, since)
        details = {"wrong": sum(s.predicted_class != s.label for s in recent), "images": len(recent)}
        stage = None if stage == "persistent" and now < self.start else stage
        return [Detection(self.name, self.attack_start, details | {"stage": stage})]

    def start_alert(self, version: ModelVersion, samples: Samples, attack_start: int, now: int) -> None:
        self.is_randomized = self.settings.randomize and tolerates_randomization(version, samples)
        self.attack_start, self.alert_start, self.alert_end = attack_start, now, now + ALERT_SAMPLE_COUNT

    def _run_test_if_due(self, batch: Batch, since: int) -> bool:
        """Return whether the test has run now, and is positive."""
        recent, now = _select_samples(batch, since), batch.next_sequence_number
        interval = min(len(recent) // 2, MAX_SAMPLE_COUNT * (4 if self.is_attacked else 1))
        if len(recent) < MIN_SAMPLE_COUNT or now - self.last_test < interval:
            return False
        clean, self.last_test = select_balanced(_select_clean(batch.version, batch.samples), MAX_SAMPLE_COUNT), now
        self.is_attacked = detect_attack(batch.version, recent[-MAX_SAMPLE_COUNT:], clean, batch.recent_unlabeled)
        return self.is_attacked


@torch.no_grad()
def tolerates_randomization(version: ModelVersion, samples: Samples) -> bool:
    """A frozen backbone was not trained on randomized images, and its anomaly score takes them for defects."""
    if version.is_frozen or not (clean := _select_clean(version, samples)):
        return False
    model, batches = version.model, stack_pixels(clean).split(MAX_SAMPLE_COUNT)
    features = torch.cat([version.extractor.encode_verified(randomize_images(to_float(b), model)) for b in batches])
    is_correct = (model.head.classify(features).argmax(1) == stack_labels(clean, model)).cpu().numpy()
    was_correct = compute_correct_mask(model, version.extractor, clean)
    return not Comparison(clean, was_correct, is_correct).is_worse(MAX_RANDOMIZATION_COST)


def _select_clean(version: ModelVersion, samples: Samples) -> Samples:
    return split_samples([sample for sample in samples if sample.is_replay], version.model)[1]


def _find_suspect_start(window: LabelWindow) -> int | None:
    # A weak attack triggers neither CUSUM test, since both must tolerate label noise.
    starts = [start for start in (*window.drift_starts.values(), window.find_error_start(0)) if start is not None]
    return min(starts, default=window.find_elevated_start(MAX_SAMPLE_COUNT))


def _select_samples(batch: Batch, since: int) -> Samples:
    recent = [s for s in batch.samples if s.sequence_number >= since and s.label in batch.window.classes]
    return drop_near_duplicates([sample for sample in recent if sample.predicted_class is not None])


@torch.no_grad()
def detect_attack(version: ModelVersion, recent: Samples, clean: Samples, stream: Sequence[UnlabeledSample]) -> bool:
    from scipy import stats

    def is_positive(changes: Tensor) -> bool:
        if not changes.any():
            return False
        return stats.wilcoxon(changes.cpu(), None, "pratt", alternative="greater").pvalue < SIGNIFICANCE_LEVEL

    if len(clean) < MIN_SAMPLE_COUNT or len(version.classes) < 2:
        return False
    prediction_losses, label_gains = _compute_margin_changes(version, recent)
    if not is_positive(label_gains):
        return False
    is_fragile = prediction_losses > _compute_margin_changes(version, clean)[0].quantile(1 - FRAGILE_FRACTION)
    if stats.binomtest(int(is_fragile.sum()), len(recent), FRAGILE_NULL_RATE, "greater").pvalue < SIGNIFICANCE_LEVEL:
        return True
    if len(stream) < MIN_SAMPLE_COUNT:
        return False
    pixels = stack_pixels(stream[-2 * MAX_SAMPLE_COUNT :])
    before = version.model.head.classify(version.extractor.encode_verified(pixels))
    after = _classify_translated(version, pixels)
    return is_positive(compute_margins(after, after.argmax(1)) - compute_margins(before, before.argmax(1)))


def _compute_margin_changes(version: ModelVersion, samples: Samples) -> tuple[Tensor, Tensor]:
    """Return the margin that each prediction loses under translation, and the margin that each label gains."""
    before, after = version.compute_logits(samples), _classify_translated(version, stack_pixels(samples))
    targets = before.argmax(1), stack_labels(samples, version.model)
    prediction_gains, label_gains = (compute_margins(after, t) - compute_margins(before, t) for t in targets)
    return -prediction_gains, label_gains


def _classify_translated(version: ModelVersion, pixels: Tensor) -> Tensor:
    """Translate alternately left and right, because one direction could undo a real camera displacement."""
    images, width = to_float(pixels), pixels.shape[3]
    translated, distance = torch.empty_like(images), max(1, width // 32)
    for parity, offset in enumerate((-distance, distance)):
        translated[parity::2] = images[parity::2, ..., (torch.arange(width) + offset).clamp(0, width - 1)]
    translated = images.lerp(translated, min(1.0, width / 24))  # a subpixel translation for very small images
    translated = translated.flip(3) if version.model.augmentation["flips"] else translated
    return version.model.head.classify(version.extractor.encode_verified(translated))

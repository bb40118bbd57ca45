"""Tests of whether the predictions for recent labeled samples still match their labels."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from rcmodel.runtime.detectors.cusum import compute_cusum, compute_threshold, estimate_upper_rate
from rcmodel.runtime.samples import Samples

MIN_PAIR_COUNT = 3
# Few ordinary errors are as typical as the second threshold, so drift between similar classes is detected sooner.
TYPICALITY_THRESHOLDS = 0.0, 0.2
PRIOR_CORRECT_COUNT = 10  # pseudo-observations, because errors on typical images are rare in any model
ERROR_RATE_MARGIN = 0.03
EXCESS_Z_SCORE = 3.0

Pair = tuple[str, str]  # the predicted class and the label


class ConfusionReference:
    """The undisturbed confusion rates, from rows of (predicted class, label, typicality) of validation samples."""

    def __init__(self, rows: Iterable[tuple[str, str, float]], label_noise: float) -> None:
        self.rows, self.label_noise = list(rows), label_noise
        self._counts = {t: Counter((a, b) for a, b, value in self.rows if value >= t) for t in TYPICALITY_THRESHOLDS}
        self._predicted, self._labels = (Counter(row[column] for row in self.rows) for column in (0, 1))
        self.mean_error_rate = sum(predicted != label for predicted, label, _ in self.rows) / max(1, len(self.rows))

    def get_pair_rates(self, pair: Pair, min_typicality: float) -> tuple[float, float]:
        """Return upper bounds on the rate of `pair` among samples with its predicted class, and with its label."""
        count, prior = self._counts[min_typicality][pair], PRIOR_CORRECT_COUNT if min_typicality else 0
        by_prediction = estimate_upper_rate(count, self._predicted[pair[0]] + prior) + self.label_noise
        by_label = estimate_upper_rate(count, self._labels[pair[1]] + prior) + self.label_noise / 4
        return min(by_prediction, 1), min(by_label, 1)

    def get_error_rate(self, label: str) -> float:
        error_count = self._labels[label] - self._counts[0][label, label]
        return min(estimate_upper_rate(error_count, self._labels[label]) + self.label_noise + ERROR_RATE_MARGIN, 1)


class LabelWindow:
    """`samples` are in order of arrival, with their predictions and without near-duplicates."""

    def __init__(
        self, samples: Samples, reference: ConfusionReference, classes: Sequence[str], false_alarms: float
    ) -> None:
        self.samples, self.reference, self.classes, self.false_alarms = samples, reference, set(classes), false_alarms

    @cached_property
    def drift_starts(self) -> dict[Pair, int]:
        """The pairs of classes that occur too often, each with the sequence number from which it does.

        A pair must be too frequent both for its predicted class and for its label. A skewed class mix inflates the
        first rate through ordinary confusion, or the second through label noise, but not both.
        """
        pairs = [(str(sample.predicted_class), sample.label) for sample in self.samples]
        codes = {name: code for code, name in enumerate({name for pair in pairs for name in pair})}
        columns = np.array([(codes[predicted], codes[label]) for predicted, label in pairs]).T
        typicality = np.array([sample.typicality for sample in self.samples])
        threshold = compute_threshold(self.false_alarms, 2 * len(TYPICALITY_THRESHOLDS) * len(self.classes))
        starts = {}
        for pair, count in Counter(pairs).items():
            if count < MIN_PAIR_COUNT or pair[0] == pair[1] or pair[1] not in self.classes:
                continue
            is_predicted, is_labeled = columns[0] == codes[pair[0]], columns[1] == codes[pair[1]]
            for min_typicality in TYPICALITY_THRESHOLDS:
                hits = is_predicted & is_labeled & (typicality >= min_typicality)
                tests = zip(
                    (is_predicted, is_labeled), self.reference.get_pair_rates(pair, min_typicality), strict=True
                )
                if all(compute_cusum(hits[mask], rate)[0] >= threshold for mask, rate in tests):
                    start = compute_cusum(is_labeled[is_predicted], self.reference.get_pair_rates(pair, 0)[0])[1]
                    starts[pair] = self.samples[np.flatnonzero(is_predicted)[start]].sequence_number
        return starts

    def find_error_start(self, since: int) -> int | None:
        """Return the sequence number >= `since` from which errors are too frequent. Queried samples are excluded."""
        samples = [s for s in self.samples if s.label in self.classes and s.sequence_number >= since]
        samples = [sample for sample in samples if not sample.was_queried]
        rates = {label: self.reference.get_error_rate(label) for label in {sample.label for sample in samples}}
        is_error = np.array([sample.predicted_class != sample.label for sample in samples], bool)
        statistic, start = compute_cusum(is_error, np.array([rates[sample.label] for sample in samples]))
        return samples[start].sequence_number if statistic >= compute_threshold(self.false_alarms, 1) else None

    def find_elevated_start(self, count: int) -> int | None:
        """Return the start of the latest `count` samples if their errors are a standard deviation above normal."""
        latest = self.samples[-count:]
        expected = self.reference.mean_error_rate * len(latest)
        is_elevated = sum(s.predicted_class != s.label for s in latest) > expected + math.sqrt(expected)
        return latest[0].sequence_number if is_elevated and 2 * len(latest) >= count else None

    def has_excess_errors(self, since: int) -> bool:
        """Test once, with no allowance for the class mix, whether errors from `since` on exceed the label noise."""
        samples = [s for s in self.samples if s.sequence_number >= since and s.label in self.classes]
        errors = [sample.predicted_class != sample.label for sample in samples if not sample.was_queried]
        rate = min(self.reference.mean_error_rate + self.reference.label_noise, 1)
        return sum(errors) > rate * len(errors) + EXCESS_Z_SCORE * math.sqrt(len(errors) * rate * (1 - rate)) + 1

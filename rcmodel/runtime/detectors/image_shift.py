"""Detection of a distribution shift from unlabeled images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rcmodel.data.stream_duplicates import compute_distances, compute_signatures
from rcmodel.model.class_percentiles import ClassPercentiles
from rcmodel.runtime.detectors.cusum import compute_cusum, compute_threshold
from rcmodel.runtime.detectors.protocol import Batch, Detection, Detector
from rcmodel.runtime.model_comparison import Mask
from rcmodel.runtime.samples import Samples, UnlabeledSample, select_balanced
from rcmodel.runtime.settings import RuntimeSettings

SIGNS = ("less familiar", "darker", "flatter", "blurrier", "brighter", "harsher", "noisier")
UNFAMILIAR = SIGNS[0]
TAIL_FRACTION = 0.25  # an image shows a sign if it lies in this tail of its class
NULL_RATE = 0.45  # exceeds TAIL_FRACTION to allow for the reference's sampling error and for a few outliers
WINDOW_SIZE, LABELED_WINDOW_SIZE, MAX_REFERENCE_COUNT = 512, 128, 2048  # in distinct images


class ImageShiftDetector(Detector):
    """A detection lists a sign once, and again only after the stream has been free of it.

    A detection with no sign confirms a continuing shift, or one in the labeled samples, while errors are too frequent.
    """

    name, STORED_KEYS = "image_shift", "start hits signatures active_signs"

    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        self.hits, self.signatures = torch.zeros(0, len(SIGNS), dtype=torch.bool), compute_signatures([])
        self.active_signs: set[str] = set()
        self._reference: list[ClassPercentiles] | None = None
        self._statistics: dict[str, Tensor] = {}  # of the reference samples, by digest
        self._threshold = compute_threshold(settings.false_alarms, len(SIGNS))

    def update(self, batch: Batch) -> list[Detection]:
        if starts := self._find_new_signs(batch):
            image_count = len(self.hits) - min(starts.values())
            # At most `image_count` distinct labeled samples can have arrived since the shift began.
            since = 0 if batch.is_complete else max(batch.next_sequence_number - image_count, batch.window_start)
            return [Detection(self.name, since, {"signs": list(starts), "images": image_count})]
        if (error_start := batch.window.find_error_start(0)) is None:
            return []
        samples = batch.window.samples[-LABELED_WINDOW_SIZE:]
        hits = self._compute_hits(batch, samples, [sample.label for sample in samples])
        is_shifted = self.active_signs or any(compute_cusum(row, NULL_RATE)[0] >= self._threshold for row in hits.T)
        return [Detection(self.name, error_start, {"signs": []})] if is_shifted else []

    def _find_new_signs(self, batch: Batch) -> dict[str, int]:
        """Return each new sign with the index in `hits` at which it starts."""
        if not (samples := batch.new_unlabeled):
            return {}
        classes = [sample.nearest for sample in samples]
        hits = self._compute_hits(batch, samples, classes)
        hits[:, 0] = batch.version.typicality(classes, [sample.familiarity for sample in samples]) < TAIL_FRACTION
        # Each image replaces its earlier near-duplicates, so that a scene is one observation.
        earlier, new = self.signatures[-WINDOW_SIZE:], compute_signatures(sample.pixels for sample in samples)
        is_latest = compute_distances(earlier, new).amin(0) >= batch.duplicate_radius
        self.hits = torch.cat([self.hits[-WINDOW_SIZE:], torch.from_numpy(hits)])[is_latest]
        self.signatures, starts = torch.cat([earlier, new])[is_latest], {}
        for sign, sign_hits in zip(SIGNS, self.hits.numpy().T, strict=True):
            statistic, start = compute_cusum(sign_hits, NULL_RATE)
            if statistic < 1 and sign_hits.mean() < (TAIL_FRACTION + NULL_RATE) / 2:
                self.active_signs.discard(sign)
            elif statistic >= self._threshold and sign not in self.active_signs:
                starts[sign] = start
        self.active_signs.update(starts)
        return starts

    def _compute_hits(self, batch: Batch, samples: Samples | Sequence[UnlabeledSample], classes: list[str]) -> Mask:
        """Return whether each sample shows each sign, except for `UNFAMILIAR`."""
        self._reference = self._reference or self._fit_reference(batch.samples)
        statistics = torch.stack([_compute_image_statistics(sample.pixels) for sample in samples])
        percentiles = np.full((len(samples), 4), 0.5)
        for column, reference in enumerate(self._reference):
            percentiles[:, column + 1] = reference(classes, statistics[:, column])
        return np.hstack([percentiles < TAIL_FRACTION, percentiles[:, 1:] > 1 - TAIL_FRACTION])

    def reset(self, start: int) -> None:
        self.start, self._reference = start, None  # the classes may have changed

    def _fit_reference(self, samples: Samples) -> list[ClassPercentiles]:
        """Use the replay samples, or for a class that has none, the stream's."""
        if not (replay_labels := {sample.label for sample in samples if sample.is_replay}):
            return []
        samples = [
            s for s in samples if s.is_replay or (s.label not in replay_labels and s.sequence_number < self.start)
        ]
        samples, cache = select_balanced(samples, MAX_REFERENCE_COUNT), self._statistics
        self._statistics = {
            s.digest: cache[s.digest] if s.digest in cache else _compute_image_statistics(s.pixels) for s in samples
        }
        columns = torch.stack([self._statistics[sample.digest] for sample in samples]).T
        return [ClassPercentiles([sample.label for sample in samples], column) for column in columns]


def _compute_image_statistics(image: Tensor) -> Tensor:
    """Return the brightness, the log contrast, and the log fraction of the contrast that is fine detail."""
    gray = image.numpy().mean(0, dtype=np.float32)
    contrast = gray.std() + 1
    detail = sum(np.abs(np.diff(gray, 2, axis)).mean() for axis in (0, 1) if gray.shape[axis] > 2) + 0.1
    return torch.tensor([gray.mean(), np.log(contrast), np.log(detail / contrast)], dtype=torch.float32)

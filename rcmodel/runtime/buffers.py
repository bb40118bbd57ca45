"""Bounded, thread-safe buffers of labeled and unlabeled samples."""

import threading
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from torch import Tensor

from rcmodel.data import Replay, find_name, fold_name
from rcmodel.data.stream_duplicates import DuplicateIndex, estimate_radius
from rcmodel.io.state_file import State, Stateful
from rcmodel.model import Judgement
from rcmodel.runtime.samples import (
    Id,
    LabelEdits,
    LabeledSample,
    UnlabeledSample,
    compute_digest,
    create_unlabeled_samples,
)
from rcmodel.runtime.serialization import pack_samples, unpack_samples
from rcmodel.runtime.settings import RuntimeSettings

VALIDATION_INTERVAL = 5  # one new sample in this many is a validation sample
SUFFICIENT_VALIDATION_COUNT = 30  # per class; beyond it the interval doubles
MIN_CLASS_CAPACITY, MAX_UNKNOWN_LABELS = 40, 1024
LABELED_KEYS = """label original_label is_validation sequence_number digest duplicate_group predicted_class typicality
was_queried status"""
UNLABELED_KEYS = "id nearest is_accepted familiarity membership margin features"


def compute_class_capacity(settings: RuntimeSettings, label_count: int, image_bytes: int) -> int:
    affordable = settings.buffer_bytes // (label_count * image_bytes)
    return min(settings.labeled_per_class, max(MIN_CLASS_CAPACITY, affordable))


class LabeledBuffer(Stateful):
    """The samples of the replay file, which are never evicted, and a FIFO queue for each label of the stream."""

    STORED_KEYS = "next_sequence_number contiguous_start groups"

    def __init__(self, settings: RuntimeSettings, replay: Replay | None = None, classes: Sequence[str] = ()) -> None:
        self.settings = settings
        self.next_sequence_number = 0
        self.contiguous_start = 0  # no sample from this sequence number on has been evicted
        self.groups: dict[str, tuple[str, ...]] = {}  # the groups requested for labels that are not yet classes
        self._samples: dict[tuple[str, bool], LabeledSample] = {}  # by digest and `is_replay`
        self._lock = threading.Lock()
        parts = [] if replay is None else [replay.memory, replay.diagnostic]
        rows = [(*row, index == 1) for index, part in enumerate(parts) for row in zip(*part, strict=True)]
        for number, (image, label, is_validation) in enumerate(rows, -len(rows)):
            name, digest = classes[int(label)], compute_digest(image)
            self._samples[digest, True] = LabeledSample(image, name, name, is_validation, number, digest, number)

    @cached_property
    def _duplicates(self) -> DuplicateIndex[tuple[str, bool]]:
        """Its keys are those of `_samples`."""
        samples = self._samples.values()
        parts = ([s.pixels for s in samples if s.is_replay and s.is_validation == flag] for flag in (False, True))
        return DuplicateIndex(estimate_radius(*parts), list(self._samples), [sample.pixels for sample in samples])

    def get_duplicate_radius(self) -> float:
        with self._lock:
            return self._duplicates.radius

    def get_samples(self) -> list[LabeledSample]:
        """Return the active samples in order of arrival."""
        with self._lock:
            return [sample for sample in self._samples.values() if sample.status in ("active", "relabeled")]

    def add(
        self,
        pixels: Tensor,
        labels: Sequence[str],
        groups: Sequence[tuple[str, ...]],
        classes: Sequence[str],
        queried_rows: Collection[int] = (),
    ) -> None:
        """A repeated image replaces its earlier sample. A near-duplicate joins its predecessor's side of the split."""
        with self._lock:
            counts = Counter((sample.label, sample.is_validation) for sample in self._samples.values())
            spellings = {fold_name(label): label for label, _ in counts}
            keys = [(compute_digest(image), False) for image in pixels]
            for row, (key, match) in enumerate(zip(keys, self._duplicates.add(keys, pixels), strict=True)):
                index, digest, number = find_name(labels[row], classes), key[0], self.next_sequence_number
                name = spellings.setdefault(fold_name(labels[row]), labels[row]) if index is None else classes[index]
                if groups[row] and index is None:
                    self.groups[name] = groups[row]
                sample = LabeledSample(pixels[row].clone(), name, name, False, number, digest, number)
                sample.was_queried = row in queried_rows
                original = self._samples.pop(key, None) or self._samples.get((digest, True))
                if original := original or self._samples.get(match or key):
                    sample.is_validation, sample.duplicate_group = original.is_validation, original.duplicate_group
                    sample.status = "undone" if (original.status, original.label) == ("undone", name) else "active"
                else:  # by digest, so that an image which returns after eviction takes the same side
                    interval = VALIDATION_INTERVAL * (1 + (counts[name, True] >= SUFFICIENT_VALIDATION_COUNT))
                    is_drawn = int(digest, 16) % interval == 0 or not counts[name, True]
                    sample.is_validation = is_drawn and counts[name, False] >= VALIDATION_INTERVAL - 1
                    counts[name, sample.is_validation] += 1
                self._samples[key], self.next_sequence_number = sample, number + 1
            self._evict(set(classes), pixels[0].numel())
            self._duplicates.retain(self._samples)

    def edit_labels(self, edits: LabelEdits) -> dict[int, str]:
        """Apply `edits`, and return the previous labels for `revert_labels`."""
        with self._lock:
            samples = [sample for sample in self._samples.values() if sample.sequence_number in edits]
            previous = {sample.sequence_number: sample.label for sample in samples}
            for sample in samples:
                label = edits[sample.sequence_number]
                sample.label, sample.status = label or sample.label, "relabeled" if label else "dropped"
            return previous

    def revert_labels(self, previous: dict[int, str], evidence_labels: Collection[str], since: int) -> None:
        """Restore the `previous` labels, and deactivate the samples with `evidence_labels` from `since` on."""
        with self._lock:
            for sample in self._samples.values():
                if sample.sequence_number in previous:
                    sample.label = previous[sample.sequence_number]
                    sample.status = "active" if sample.label == sample.original_label else "relabeled"
                elif sample.sequence_number >= since and sample.label in evidence_labels:
                    sample.status = "undone"

    def state_dict(self) -> State:
        with self._lock:
            return super().state_dict() | {"samples": pack_samples(list(self._samples.values()), LABELED_KEYS)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._samples = {(s.digest, s.is_replay): s for s in unpack_samples(state["samples"], LabeledSample)}

    def _evict(self, classes: set[str], image_bytes: int) -> None:
        streamed = [sample for sample in reversed(self._samples.values()) if not sample.is_replay]
        unknown = list(dict.fromkeys(sample.label for sample in streamed if sample.label not in classes))
        labels = classes.union(unknown[:MAX_UNKNOWN_LABELS])
        capacity, counts = compute_class_capacity(self.settings, len(labels), image_bytes), Counter[str]()
        for sample in streamed:
            counts[sample.label] += 1
            if counts[sample.label] > capacity or sample.label not in labels:
                del self._samples[sample.digest, False]
                self.contiguous_start = max(self.contiguous_start, sample.sequence_number + 1)
        self.groups = {label: group for label, group in self.groups.items() if label in labels - classes}


class UnlabeledBuffer(Stateful):
    """FIFO queues of predicted images. `add` only enqueues a batch; it is unpacked when a queue is read."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.image_count = 0  # the default id of the next image
        names = "unmonitored", "recent", "accepted", "rejected", "queried"
        self._queues: dict[str, deque[UnlabeledSample]] = {name: deque(maxlen=capacity) for name in names}
        self._batches: deque[tuple[Sequence[Id], Tensor, Sequence[str], Judgement]] = deque()
        self._pending_count = 0
        self._batch_lock, self._lock = threading.Lock(), threading.RLock()

    def add(
        self, pixels: Tensor, ids: Sequence[Id | None] | None, classes: Sequence[str], judgement: Judgement | None
    ) -> None:
        """If `judgement` is None, as for a damaged model, the images are only counted."""
        pixels = pixels.clone()  # the caller may reuse its tensor
        with self._batch_lock:
            numbers = range(self.image_count, self.image_count + len(pixels))
            names = numbers if ids is None else [n if id is None else id for n, id in zip(numbers, ids, strict=True)]
            self.image_count += len(pixels)
            if judgement is not None:
                self._batches.append((names, pixels, classes, judgement))
                self._pending_count += len(pixels)
                while self._pending_count - len(self._batches[0][0]) >= self.capacity:
                    self._pending_count -= len(self._batches.popleft()[0])

    def get_samples(self, queue: str, clear: bool = False) -> list[UnlabeledSample]:
        """Return the samples of `queue`, oldest first."""
        with self._lock:
            with self._batch_lock:
                batches, self._batches, self._pending_count = self._batches, deque(), 0
            for sample in (sample for batch in batches for sample in create_unlabeled_samples(*batch)):
                for name in ("unmonitored", "recent", "accepted" if sample.is_accepted else "rejected"):
                    self._queues[name].append(sample)
            samples = list(self._queues[queue])
            if clear:
                self._queues[queue].clear()
            return samples

    def take_samples(self, ids: Iterable[Id]) -> dict[Id, UnlabeledSample]:
        """Return the latest sample of each id that is still buffered, and exclude it from later queries."""
        requested, names = set(ids), ("queried", "rejected", "accepted", "recent")
        with self._lock:
            matches = {s.id: s for name in names for s in self.get_samples(name) if s.id in requested}
            for name in names[:-1]:
                self._queues[name] = deque((s for s in self._queues[name] if s.id not in requested), self.capacity)
        return matches

    def mark_queried(self, samples: Iterable[UnlabeledSample]) -> None:
        """Retain `samples` until their labels arrive."""
        with self._lock:
            retained = {id(sample.pixels) for sample in self._queues["queried"]}
            self._queues["queried"].extend(sample for sample in samples if id(sample.pixels) not in retained)

    def keep_latest(self, count: int) -> None:
        """Restrict the training queues to the latest `count` images, because the others predate a shift."""
        with self._lock:
            latest = self.get_samples("recent")[-count:]
            for name, is_accepted in (("accepted", True), ("rejected", False)):
                self._queues[name] = deque((s for s in latest if s.is_accepted == is_accepted), self.capacity)

    def state_dict(self) -> State:
        with self._lock:
            queues = {name: self.get_samples(name) for name in self._queues}
        samples = {id(sample): sample for queue in queues.values() for sample in queue}
        indices = {key: index for index, key in enumerate(samples)}
        return {
            "samples": pack_samples(list(samples.values()), UNLABELED_KEYS),
            "queues": {name: [indices[id(sample)] for sample in queue] for name, queue in queues.items()},
            "image_count": self.image_count,
        }

    def load_state_dict(self, state: State) -> None:
        samples, self.image_count = unpack_samples(state["samples"], UnlabeledSample), state["image_count"]
        for name, indices in state["queues"].items():
            self._queues[name].extend(samples[index] for index in indices)

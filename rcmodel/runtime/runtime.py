"""The public object that a serving loop holds."""

import copy
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_device
from rcmodel.data import DecodedBatch, Images, find_name, list_images, to_float
from rcmodel.data.label_arguments import Group, Id, check_length, convert_groups, convert_ids, convert_labels
from rcmodel.errors import InputError, check_count
from rcmodel.inference import Prediction, Predictor
from rcmodel.inference.model_inputs import check_decoded, convert_pixels, read_all_images, read_batches
from rcmodel.inference.predictions import build_predictions
from rcmodel.io.files import PathLike
from rcmodel.io.state_file import State, write_nested_state
from rcmodel.io.tensor_file import read_tensors
from rcmodel.model import Classifier, Judgement, restore_model
from rcmodel.runtime.active_learning import select_queries
from rcmodel.runtime.controller import Controller
from rcmodel.runtime.detectors.label_detectors import PendingClass
from rcmodel.runtime.events import Event
from rcmodel.runtime.randomization import RandomizedClassifier, randomize_images
from rcmodel.runtime.samples import UnlabeledSample, compute_digest
from rcmodel.runtime.serialization import read_state
from rcmodel.runtime.serving_copy import DamagedError
from rcmodel.runtime.settings import RuntimeSettings
from rcmodel.runtime.versions import Health, ModelVersion

Ids = Sequence[Id | None]  # None takes the image's index in the stream


class Answers(NamedTuple):
    version: int  # of the model that answered
    predictions: list[Prediction]
    features: Tensor  # [B, F]


class Runtime:
    """Answers for images, monitors them and their labels, and updates its own copy of `model`. Thread-safe.

    `saved` is the model's file. Tensors damaged beyond parity are reloaded from it, or from the last `save`.
    """

    is_updating = False  # whether the last round left more work due

    def __init__(
        self, model: Classifier, settings: RuntimeSettings | None = None, saved: PathLike | None = None
    ) -> None:
        if not isinstance(model, Classifier):
            raise InputError(f"model must come from rcmodel.load or rcmodel.train, got {type(model).__name__}")
        settings = settings or RuntimeSettings()
        if model.replay is None and not settings.parity:
            raise InputError("parity=False requires replay data, but model.replay is None; load the replay file too")
        self._lock = threading.Lock()
        with self._lock_state():
            self._controller = Controller(copy.deepcopy(model), settings)
        if saved is not None:
            self._controller.versions.context.read_saved_tensors = lambda: read_tensors(saved, "model")[0]

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: nn.Module | None = None,
        device: str | torch.device | None = "cpu",
        settings: RuntimeSettings | None = None,
    ) -> "Runtime":
        """Resume from a file written by `save`, with its settings unless `settings` is given."""

        def load_model(packed: State) -> Classifier:
            model = restore_model(packed["tensors"], packed["config"], copy.deepcopy(backbone))
            return model.to(choose_device(device))

        runtime = cls.__new__(cls)
        runtime._lock = threading.Lock()
        with runtime._lock_state():
            state = read_state(path)
            settings = settings or RuntimeSettings.from_state_dict(state["settings"])
            runtime._controller = Controller(load_model(state["versions"]["model"]), settings)
            runtime._controller.restore(state, load_model)
        runtime._set_saved_state(path)
        return runtime

    def save(self, path: PathLike) -> None:
        """Write the whole state, including images. Damaged weights raise DamagedError, and no file is replaced."""
        with self._lock_state():
            if self.health != "sound" or self._controller.recovery_failed:
                raise DamagedError("the model is damaged, so its state is not saved")
            write_nested_state(path, "runtime", self._controller.state_dict())
            self._set_saved_state(path)

    def predict(self, images: Images, ids: Iterable[Id] | None = None) -> list[Prediction]:
        """Answer for files, PIL images, arrays or tensors, and buffer them. The default id is the path or the index."""
        if ids is not None:
            images = images if isinstance(images, Tensor) and images.ndim == 4 else list(list_images(images))
            check_length(len(images), ids := convert_ids(ids), "ids")
        remaining_ids, predictions = iter(ids or ()), []
        for batch in read_batches(images, self._version.model):
            names = [next(remaining_ids, path) for path in batch.paths]
            names = [name for name, error in zip(names, batch.errors, strict=True) if error is None]
            results = iter(self.answer(batch.pixels, names).predictions if names else ())
            for path, error in zip(batch.paths, batch.errors, strict=True):
                prediction = Prediction(error=error) if error else next(results)
                predictions.append(prediction if path is None else replace(prediction, path=path))
        return predictions

    def judge(self, batch: Tensor, ids: Iterable[Id] | None = None) -> Judgement:
        """`predict` for a tensor [B, C, H, W]. `nearest` indexes `classes`, or is -1 if damage withholds it."""
        pixels = convert_pixels(batch, self._version.model)
        return self._judge(self._version, pixels, None if ids is None else convert_ids(ids), self.is_under_attack)[0]

    def score(self, batch: Tensor) -> Judgement:
        """`judge` for test images, which are neither buffered nor learned from."""
        pixels = convert_pixels(batch, (version := self._version).model)
        return self._judge(version, pixels, None, self.is_under_attack, buffer=False)[0]

    def answer(self, pixels: Tensor, ids: Ids | None = None, buffer: bool = True) -> Answers:
        """`predict` for `pixels` that are already decoded: uint8 RGB at the model's source size."""
        version, under_attack = self._version, self.is_under_attack
        check_decoded(pixels, version.model)
        judgement, is_exact = self._judge(version, pixels, ids, under_attack, buffer)
        rows = list(build_predictions(version.model, judgement))
        if under_attack or not is_exact:
            rows = [replace(row, nearest=row.nearest if is_exact else None, under_attack=under_attack) for row in rows]
        return Answers(version.number, rows, judgement.pooled)

    def explain(self, pixels: Tensor) -> Tensor:
        """Return an evidence map [B, h, w] for decoded `pixels`. It uses a copy, since it hooks the backbone."""
        check_decoded(pixels, (version := self._version).model)
        return Predictor(version.copy_model(share_encoder=version.is_frozen)).explain(pixels)[1]

    def withdraw(self, pixels: Tensor) -> None:
        """Remove the labels given to these decoded `pixels`, and any proposal. Committed updates stay; see `undo`."""
        check_decoded(pixels, self._version.model)
        with self._lock_state():
            self._controller.withdraw_labels({compute_digest(image) for image in pixels.cpu()})

    def teach(
        self, images: Images | DecodedBatch, labels: Any, group: Group = None, queried: bool = False
    ) -> dict[str, str]:
        """Add labeled images, with the `group` for a new label. Return the error for each unreadable file.

        Pass `queried=True` if they were selected for being uncertain, so that their errors raise no alarm.
        """
        names, batch = convert_labels(labels, self.classes), read_all_images(images, self._version.model)
        check_length(len(batch.errors), names, "labels")
        groups = convert_groups(group, len(names))
        if rows := [row for row, error in enumerate(batch.errors) if error is None]:
            names, groups = [names[row] for row in rows], [groups[row] for row in rows]
            self._controller.labeled.add(batch.pixels, names, groups, self.classes, range(len(rows) * queried))
        return batch.report_errors()

    def label(self, ids: Iterable[Id], labels: Any, group: Group = None) -> list[Id]:
        """Add labels for images that were predicted earlier. Return the ids that are no longer buffered."""
        ids, names = convert_ids(ids), convert_labels(labels, self.classes)
        names *= len(ids) if isinstance(labels, str) else 1  # one label for a whole cluster
        check_length(len(ids), names, "labels")
        groups, controller = convert_groups(group, len(ids)), self._controller
        queried = {sample.id for sample in controller.unlabeled.get_samples("queried")}
        samples = controller.unlabeled.take_samples(ids)
        if rows := [row for row, id in enumerate(ids) if id in samples]:
            pixels = torch.stack([samples[ids[row]].pixels for row in rows])
            queried_rows = {index for index, row in enumerate(rows) if ids[row] in queried}
            names, groups = [names[row] for row in rows], [groups[row] for row in rows]
            controller.labeled.add(pixels, names, groups, self.classes, queried_rows)
            if (version := self._version).is_frozen:  # the features of the prediction are still valid
                known = {compute_digest(s.pixels): s.features for s in samples.values() if s.features is not None}
                version.extractor.cache.update(known)
        return [id for id in ids if id not in samples]

    def queries(self, count: int) -> list[UnlabeledSample]:
        """Return the images most worth labeling, best first. Pass their ids to `label`."""
        check_count("count", count)
        buffer = self._controller.unlabeled
        samples = select_queries(self.model, [*buffer.get_samples("accepted"), *buffer.get_samples("rejected")], count)
        buffer.mark_queried(samples)
        return samples

    def update(self, complete: bool = False) -> list[Event]:
        """Run one bounded round, and return the new events. `complete` states that no more labels will arrive."""
        self._run_round(complete)
        return self._controller.log.pop_unreported()

    def settle(self, complete: bool = False) -> list[Event]:
        """Run rounds until no work is due, and return the new events."""
        while self._run_round(complete):
            pass
        return self._controller.log.pop_unreported()

    @contextmanager
    def background(self, pause: float = 0.5) -> Iterator["Runtime"]:
        """Run rounds on a thread that sleeps `pause` seconds when idle. Its exception is raised on exit."""
        stop, errors = threading.Event(), list[Exception]()

        def run_rounds() -> None:
            try:
                while not stop.wait(0 if self._run_round() else pause):
                    pass
            except Exception as error:
                self._controller.log.add("notice", None, f"Updates have stopped: {error!r}")
                errors.append(error)

        thread = threading.Thread(target=run_rounds, name="rcmodel updates")
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()
        if errors:
            raise errors[0]

    def merge(self, old: str | Sequence[str], into: str) -> None:
        """Confirm that the classes `old` are now labeled `into`, which is another class or a new name."""
        with self._lock_state():
            classes, target = self.classes, convert_labels(into, self.classes)[0]
            names = [classes[index] for index in self._version.model.hierarchy.indices(convert_ids(old))]
            target = target if (index := find_name(target, classes)) is None else classes[index]
            if not names or target in names:
                raise InputError(f"old must name classes other than into={into!r}, got {old!r}")
            self._controller.merge_classes(names, target)

    def undo(self) -> None:
        """Restore the version and the labels from before the last update. Its evidence does not trigger it again."""
        with self._lock_state():
            self._controller.undo()

    def approve(self) -> None:
        with self._lock_state():
            self._controller.commit(self._controller.pop_proposal())

    def reject(self) -> None:
        """Drop the proposal. It returns only on new evidence."""
        with self._lock_state():
            self._controller.reject(self._controller.pop_proposal())

    def declare_attack(self) -> None:
        """Set `is_under_attack` to True, for an attack that another runtime on the same stream has detected."""
        with self._lock_state():
            if detector := self._controller.monitor.attacks:
                now = (labeled := self._controller.labeled).next_sequence_number
                detector.start_alert(self._version, labeled.get_samples(), now, now)

    def dismiss_attack(self) -> None:
        """Set `is_under_attack` to False until the attack is detected again."""
        with self._lock_state():
            if detector := self._controller.monitor.attacks:
                detector.alert_end, detector.is_attacked = 0, False

    def create_attack_target(self) -> nn.Module:
        """Return `model`, with the randomization that answers have now. Attack a randomized one with `repeats`."""
        return RandomizedClassifier(self.model) if self.is_randomized else self.model

    @property
    def is_under_attack(self) -> bool:
        """True from the detection of an attack until 512 labels have shown no evidence of it."""
        return (detector := self._controller.monitor.attacks) is not None and detector.alert_end > 0

    @property
    def is_randomized(self) -> bool:
        """True while under attack, unless `settings.randomize` is False or the model would lose accuracy by it."""
        detector = self._controller.monitor.attacks
        return detector is not None and self.is_under_attack and detector.is_randomized

    @property
    def proposal(self) -> str | None:
        """With `watch_only`, the description of the update that waits for `approve` or `reject`."""
        return None if (candidate := self._controller.proposal) is None else candidate.description

    @property
    def pending_classes(self) -> list[PendingClass]:
        """The labels that are not classes, each with the reason why no update has added it. Valid between rounds."""
        samples = self._controller.labeled.get_samples()
        return self._controller.monitor.new_labels.list_pending(samples, set(self.classes))

    @property
    def events(self) -> list[Event]:
        return self._controller.log.get_events()

    @property
    def model(self) -> Classifier:
        """The current model in full precision, with its flipped bits repaired. Copy it before modifying it."""
        for module in (version := self._version).master_modules:
            module.repair_weights()
        return version.model

    @property
    def serving(self) -> Classifier:
        """The module whose weights produce the answers. An update replaces it."""
        return self._version.serving

    @property
    def version(self) -> int:
        """A number that increases with every update and every `undo`."""
        return self._version.number

    @property
    def kept_versions(self) -> list[tuple[int, str]]:
        """For each update that `undo` can revert, oldest first: the version before it, and its description."""
        return [(entry.version, entry.description) for entry in self._controller.versions.get_entries()]

    @property
    def classes(self) -> list[str]:
        return list(self._version.classes)

    @property
    def health(self) -> Health:
        return self._version.health

    @property
    def settings(self) -> RuntimeSettings:
        return self._controller.settings

    @property
    def _version(self) -> ModelVersion:
        return self._controller.versions.current

    @contextmanager
    def _lock_state(self) -> Iterator[None]:
        with self._lock, torch.inference_mode(False):
            yield

    def _set_saved_state(self, path: PathLike) -> None:
        self._controller.versions.context.read_saved_tensors = lambda: read_state(path)["versions"]["model"]["tensors"]

    def _run_round(self, is_complete: bool = False) -> bool:
        with self._lock_state():
            self.is_updating = self._controller.run_round(is_complete)
            return self.is_updating

    def _judge(
        self, version: ModelVersion, pixels: Tensor, ids: Ids | None, under_attack: bool, buffer: bool = True
    ) -> tuple[Judgement, bool]:
        if ids is not None:
            check_length(len(pixels), ids, "ids")
        images = randomize_images(to_float(pixels), version.model) if under_attack and self.is_randomized else pixels
        judgement, is_exact = version.judge(images)
        if under_attack:  # the calibration does not hold for manipulated images
            judgement = judgement._replace(probability=torch.full_like(judgement.probability, torch.nan))
        if buffer:
            self._controller.unlabeled.add(pixels, ids, version.classes, judgement if is_exact else None)
        return judgement, is_exact

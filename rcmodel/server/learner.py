"""The server that learns: it feeds stored labels to the runtime, runs its updates, and saves the results.

Everything that changes the runtime runs on one background thread, so a checkpoint matches its label sequence.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path

from torch import Tensor

from rcmodel.data import DecodedBatch
from rcmodel.errors import InputError
from rcmodel.progress import log
from rcmodel.runtime import DamagedError, Event
from rcmodel.server.database import LabelEntry, Row, StorageError
from rcmodel.server.image_codec import stack_images
from rcmodel.server.prediction_service import Deployment, PredictionService
from rcmodel.server.settings import ServerSettings
from rcmodel.server.state_directory import StateDirectory

IDLE_INTERVAL, RETRY_INTERVAL = 0.5, 10.0  # seconds
CHECKPOINT_INTERVAL = 600.0  # seconds; bounds the labels to replay after a crash
LABEL_CHUNK_SIZE = 128
SAVE_JOB = "Saving the model"


class ConflictError(InputError):
    """A command refers to a proposal or a version that is not the current one."""


class Learner:
    def __init__(self, model_path: Path, state_path: Path, settings: ServerSettings) -> None:
        self.state = StateDirectory(state_path, model_path, settings)
        self.runtime, self.database = self.state.runtime, self.state.database
        self.service = PredictionService(Deployment(self.runtime), settings, self.database)
        self._worker = self.service.update_worker
        self._label_sequence = self._saved_label_sequence = self.state.get_label_sequence()
        self._checked_label_sequence = self._label_sequence  # of the last label that a finished round has seen
        self._pending_classes = self.runtime.pending_classes
        self._last_event = next(reversed(self.runtime.events), None)
        self._unsaved_events: list[Event] = []
        self._save_time, self._retry_time = time.monotonic(), 0.0
        self.snapshot = self._saved_snapshot = self._create_snapshot()
        self._save_changes()

    def close(self) -> None:
        self.service.close()
        self._save_changes(is_forced=True)
        self.state.close()

    def get_status(self) -> Row:
        """The version is reported once it is saved, so that a restart never precedes a reported one."""
        unchecked_label_count = self.database.get_last_label_sequence() - self._checked_label_sequence
        return {
            "role": "learner",
            "version": self.snapshot["version"],
            "classes": self.snapshot["classes"],
            "label_count": self.database.label_count,
            "proposal": self.snapshot["proposal"],
            "is_updating": self.runtime.is_updating,
            "unchecked_label_count": unchecked_label_count,
            "pending_classes": [pending._asdict() for pending in self._pending_classes],
            "expected_rejected_fraction": self.state.expected_rejected_fraction,
            "requires_approval": self.runtime.settings.watch_only,
            "new_class_images": self.runtime.settings.new_class_images,
            "disk_used_bytes": self.database.get_used_bytes(),
            "disk_budget_bytes": self.database.budget_bytes,
        }

    async def run_updates(self) -> None:
        while True:
            try:
                await self._worker.run(self._run_round)
                self.service.set_problem("Updating", None)
                await asyncio.sleep(0 if self.runtime.is_updating else IDLE_INTERVAL)
            except Exception as error:  # the current version goes on answering
                self.service.set_problem("Updating", error)
                await asyncio.sleep(RETRY_INTERVAL)

    async def decide_proposal(self, proposal: str, is_approved: bool) -> None:
        def decide() -> None:
            if self.runtime.proposal != proposal:
                raise ConflictError(
                    f"the update that waits for approval is {self.runtime.proposal!r}, not {proposal!r}"
                )
            (self.runtime.approve if is_approved else self.runtime.reject)()

        await self._run_command(decide)

    async def restore_version(self, version: int) -> None:
        def restore() -> None:
            versions = [number for number, _ in self.runtime.kept_versions]
            if version not in versions:
                raise ConflictError(f"version must be one of the kept versions {versions}, got {version}")
            for _ in versions[versions.index(version) :]:
                self.runtime.undo()

        await self._run_command(restore)

    async def merge_classes(self, old: str, into: str) -> None:
        await self._run_command(lambda: self.runtime.merge(old, into))

    async def dismiss_attack(self) -> None:
        await self._run_command(self.runtime.dismiss_attack)

    async def _run_command(self, command: Callable[[], None]) -> None:
        def run_and_save() -> None:
            self._apply_labels(self.database.get_last_label_sequence())
            command()
            self._pending_classes = self.runtime.pending_classes
            if error := self._save_changes(is_forced=True):
                raise StorageError(f"the change is in effect, but a restart would revert it: {error}")

        await self._worker.run(run_and_save)

    def _run_round(self) -> None:
        # Without a fixed end, labels that arrive faster than they are applied would postpone the round indefinitely.
        self._apply_labels(self.database.get_last_label_sequence())
        self.runtime.update()
        self._save_changes()
        self._pending_classes, self._checked_label_sequence = self.runtime.pending_classes, self._label_sequence

    def _apply_labels(self, last_sequence: int) -> None:
        """Pass the label log up to `last_sequence` to the runtime. After a crash this replays it."""
        while self._label_sequence < last_sequence:
            rows = self.database.read_label_log(self._label_sequence, LABEL_CHUNK_SIZE)
            for (is_queried, is_withdrawal), run in groupby(rows, lambda row: (row[1], row[2].label is None)):
                sequences, _, entries = zip(*run, strict=True)
                if is_withdrawal:
                    self._withdraw_labels([entry.id for entry in entries])
                else:
                    self._add_labels(entries, is_queried)
                self._label_sequence = sequences[-1]

    def _add_labels(self, entries: Sequence[LabelEntry], is_queried: bool) -> None:
        evicted_ids = set(self.runtime.label(*zip(*entries, strict=True)))
        if evicted := [entry for entry in entries if entry.id in evicted_ids]:
            ids, labels, groups = zip(*evicted, strict=True)
            images = DecodedBatch(self._load_pixels(ids), [None] * len(ids), [None] * len(ids))
            self.runtime.teach(images, labels, groups, queried=is_queried)

    def _withdraw_labels(self, ids: Sequence[str]) -> None:
        self.runtime.withdraw(pixels := self._load_pixels(ids))
        self.runtime.answer(pixels, ids)  # which makes the images candidates for review again

    def _load_pixels(self, ids: Sequence[str]) -> Tensor:
        return stack_images([self.service.codec.load_pixels(self.database.get_image(image_id)) for image_id in ids])

    def _create_snapshot(self) -> Row:
        keys = "version", "classes", "proposal", "kept_versions", "is_under_attack"
        return {key: getattr(self.runtime, key) for key in keys}

    def _collect_events(self) -> None:
        """`update` returns only the events of rounds, and not yet those of a command."""
        events = list(takewhile(lambda event: event is not self._last_event, reversed(self.runtime.events)))
        for event in reversed(events):
            log.info("%s: %s", event.kind, event.message)
            self.service.metrics.events.labels(event.kind).inc()
            self._unsaved_events.append(event)
            self._last_event = event

    def _save_events(self) -> None:
        self.database.commit_history(self.runtime.version, self.runtime.classes, self._unsaved_events, None)
        self._unsaved_events = []

    def _save_changes(self, is_forced: bool = False) -> Exception | None:
        """Save the new events, with a checkpoint if the version has changed. Return the error if that fails."""
        self._collect_events()
        snapshot, now = self._create_snapshot(), time.monotonic()
        is_stale = self._label_sequence != self._saved_label_sequence and now > self._save_time + CHECKPOINT_INTERVAL
        is_stale |= SAVE_JOB in self.service.problems
        # After a restart, an event that has no checkpoint would be raised again by the replayed labels.
        has_findings = any(event.kind not in ("fault", "degraded") for event in self._unsaved_events)
        try:
            if now < self._retry_time and not is_forced:
                return None
            if is_forced or is_stale or has_findings or snapshot != self._saved_snapshot:
                self.state.save_checkpoint(self._label_sequence, self._unsaved_events)
                self._saved_snapshot, self._saved_label_sequence, self._save_time = snapshot, self._label_sequence, now
                self._unsaved_events = []
            elif self._unsaved_events:
                self._save_events()
            self.state.publish_version()
            self.service.set_problem(SAVE_JOB, None)
        except (OSError, InputError, DamagedError) as error:
            self._retry_time = now + RETRY_INTERVAL
            self.service.set_problem(SAVE_JOB, error)
            if self._unsaved_events:  # the operator must see them, above all those about damage
                with suppress(StorageError):
                    self._save_events()
            return error
        finally:
            self.snapshot = snapshot
        return None

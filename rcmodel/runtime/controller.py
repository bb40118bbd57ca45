"""The owner of the runtime's state. It runs one round, and commits the resulting update.

buffers -> detectors -> diagnosis -> policy -> action -> candidate -> validation -> commit
"""

from collections.abc import Collection, Sequence

import torch

from rcmodel.data import LabeledImages, Replay
from rcmodel.data.class_names import format_name_list
from rcmodel.errors import InputError
from rcmodel.faults import WeightGuard
from rcmodel.io.state_file import State, Stateful
from rcmodel.model import Classifier
from rcmodel.model.classifier import ReplayFeatures
from rcmodel.model.description import record_update_
from rcmodel.runtime.actions.class_change import ClassChange
from rcmodel.runtime.actions.protocol import ActionContext
from rcmodel.runtime.answer_validation import validate_answers
from rcmodel.runtime.buffers import LabeledBuffer, UnlabeledBuffer
from rcmodel.runtime.detectors.image_shift import UNFAMILIAR
from rcmodel.runtime.detectors.monitor import Monitor
from rcmodel.runtime.diagnosis.causes import COOLDOWN_SAMPLE_COUNT, Diagnosis
from rcmodel.runtime.diagnosis.label_transitions import LabelTransitions
from rcmodel.runtime.diagnostic_loss import DiagnosticLoss
from rcmodel.runtime.events import EventLog, Kind
from rcmodel.runtime.paper_policy import PaperPolicy
from rcmodel.runtime.policy import Policy
from rcmodel.runtime.samples import count_labels, select_balanced, split_samples, stack_labels, stack_pixels
from rcmodel.runtime.scheduler import Scheduler
from rcmodel.runtime.serving_copy import DamagedError, GuardContext
from rcmodel.runtime.settings import RuntimeSettings
from rcmodel.runtime.tasks import Candidate, TrainingTask
from rcmodel.runtime.validation import BUDGET_RESERVE, Verdict, measure_clean_accuracy, validate_repair
from rcmodel.runtime.versions import FeatureExtractor, HistoryEntry, ModelLoader, VersionStore
from rcmodel.training.finalization import DIAGNOSTIC_IMAGE_COUNTS, REPLAY_BYTES, REPLAY_PER_CLASS

POLICIES = {"default": Policy, "paper": PaperPolicy}
TRAINING_EPSILON_FRACTION = 0.75  # of `epsilon`, because the single training step starts from a random point
MAX_REPAIR_STEP_COUNT = 256


class Controller(Stateful):
    STORED_KEYS = "log labeled unlabeled reported_mergers"

    def __init__(self, model: Classifier, settings: RuntimeSettings) -> None:
        height, width = model.encoder.config.source_size
        self.settings, self.log, self._image_bytes = settings, EventLog(), 3 * height * width
        self.labeled = LabeledBuffer(settings, model.replay, model.classes)
        capacity = max(64, settings.buffer_bytes // (4 * self._image_bytes))
        self.unlabeled = UnlabeledBuffer(min(settings.unlabeled_images, capacity))
        self.versions = VersionStore(model, GuardContext(settings, self.log))
        if stored_features := model.get_replay_features():
            rows = torch.cat(stored_features)  # a replay sample's sequence number is its negative index
            cache = self.versions.current.extractor.cache
            cache |= {sample.digest: rows[sample.sequence_number] for sample in self.labeled.get_samples()}
        generator, has_replay = torch.Generator().manual_seed(settings.seed), model.replay is not None
        self.context = ActionContext(settings, self.versions, self.labeled, self.unlabeled, generator, has_replay)
        self.policy = POLICIES[settings.policy](self.context)
        self.monitor = Monitor(self.policy.detector_types, self.labeled, self.unlabeled)
        self.scheduler = Scheduler(self.policy)
        self.proposal: Candidate | None = None
        self.recovery_failed = False
        self.reported_mergers: set[tuple[str, str]] = set()
        self._fit_diagnostic()

    def run_round(self, is_complete: bool = False) -> bool:
        """Return whether more work is due. If `is_complete`, all labels follow one rule and no more will arrive."""
        self.log.round += 1
        try:
            if not self._check_weights():
                return self._repair_weights()
            if self.proposal:
                return False
            version = self.versions.current
            if self.log.round == 1 and not is_complete and (samples := self.labeled.get_samples()):
                version.extractor(samples)  # so that the first head update finds its features in the cache
            batch = self.monitor.collect_batch(version, is_complete)
            for diagnosis in self.policy.diagnose(self.monitor.detect(batch), batch):
                self._handle_diagnosis(diagnosis)
            return self.versions.current is not version or bool(self.proposal) or self._train()
        except DamagedError:
            return True  # the next round repairs it

    def merge_classes(self, names: Sequence[str], target: str) -> None:
        samples, since = self.labeled.get_samples(), self.labeled.next_sequence_number
        transitions = LabelTransitions({name: [target] for name in names})
        fresh = [sample for sample in samples if sample.label == target]
        self.proposal = None
        self._change_classes(Diagnosis("labels", since, transitions=transitions, samples=fresh))
        if self.proposal:  # this call is the approval
            self.commit(self.pop_proposal())

    def withdraw_labels(self, digests: Collection[str]) -> None:
        streamed = [sample for sample in self.labeled.get_samples() if not sample.is_replay]
        self.labeled.edit_labels({sample.sequence_number: None for sample in streamed if sample.digest in digests})
        if self.proposal and not self.proposal.is_repair:
            self.proposal = None
            self.monitor.forget_predictions(())  # so that the next round diagnoses the remaining labels again

    def pop_proposal(self) -> Candidate:
        candidate, self.proposal = self.proposal, None
        if candidate is None:
            raise InputError("no update waits for approval: `proposal` is None")
        return candidate

    def reject(self, candidate: Candidate) -> None:
        self._log_outcome("dropped", candidate, " Dropped: rejected.")
        if candidate.is_repair:
            self.recovery_failed = True
        elif candidate.label_edits is None:
            self._finish_task()
        else:
            self.monitor.refuse_labels(set(candidate.model.classes).difference(self.versions.current.classes))

    def commit(self, candidate: Candidate) -> None:
        """Apply the new version, its label edits and the detectors' resets together."""
        task, previous = self.scheduler.task, self.versions.current
        is_class_change, entries = candidate.label_edits is not None, self.versions.get_entries()
        update_id = task.update_id if task and not is_class_change else f"classes {previous.number}"
        entry = HistoryEntry(previous.model, previous.number, update_id, candidate.description)
        if candidate.label_edits is not None:
            entry.previous_labels = self.labeled.edit_labels(candidate.label_edits)
            entry.evidence_labels, entry.since = candidate.changed_labels, candidate.since
            self.monitor.forget_predictions(set(candidate.model.classes))
            self.scheduler.follow_class_change(candidate, update_id)
            dropped_count = list(candidate.label_edits.values()).count(None)
            candidate.details["labels_corrected"] = len(candidate.label_edits) - dropped_count
            candidate.details["labels_dropped"] = dropped_count
        for sample in self.labeled.get_samples():  # a cross-validated class has trained on all of its samples
            sample.is_validation &= sample.label not in candidate.details.get("cross_validated", ())
        is_continuation = bool(entries and entries[-1].update_id == update_id)
        if candidate.is_repair:
            self.versions.clear_history()  # earlier versions may share the damaged weights
        elif not is_continuation:
            self.versions.push_entry(entry)
        record_update_(candidate.model, previous.model, entry.description, candidate.changed_labels, is_continuation)
        # A class that is being learned takes images from the others, which must not count as drift.
        if is_class_change or (task and task.cause == "classes" and not candidate.is_intermediate):
            self.monitor.reset()
            self.context.accuracy_floor = None
        self._serve(candidate.model, candidate.extractor, candidate.is_intermediate)
        if not candidate.is_intermediate:
            self._log_outcome("updated", candidate)

    def undo(self) -> None:
        if not (entries := self.versions.get_entries()):
            raise InputError(f"there is no update to undo; kept_versions is {self.settings.kept_versions}")
        entry, (model, extractor) = entries[-1], self.versions.pop_model()
        self.labeled.revert_labels(entry.previous_labels, entry.evidence_labels, entry.since)
        self.proposal = self.context.accuracy_floor = None
        self.scheduler.cancel_update(entry.update_id, model.classes)
        self.monitor.forget_predictions(model.classes)
        self.monitor.reset(0 if entry.evidence_labels else COOLDOWN_SAMPLE_COUNT)
        self._serve(model, extractor)
        self.log.add("undone", None, f"Undid this update, and any training that followed it: {entry.description}.")

    def state_dict(self) -> State:
        return {
            **super().state_dict(),
            **self.monitor.state_dict(),
            **self.scheduler.state_dict(),
            "settings": self.settings.state_dict(),
            "has_replay": self.context.has_replay,
            "accuracy_floor": self.context.accuracy_floor,
            "generator": self.context.generator.get_state(),
            "versions": self.versions.state_dict(),
            "proposal": self.proposal and self.proposal.state_dict(),
        }

    def restore(self, state: State, load_model: ModelLoader) -> None:
        """`state["versions"]["model"]` must have been passed to the constructor."""
        self.load_state_dict(state)
        self.versions.load_state_dict(state["versions"], load_model)
        self.context.has_replay, self.context.accuracy_floor = state["has_replay"], state["accuracy_floor"]
        self.context.generator.set_state(state["generator"])
        self._attach_replay(self.versions.current.model, self.versions.current.extractor)
        self._fit_diagnostic()
        self.monitor.load_state_dict(state)
        self.scheduler.load_state_dict(state, self.diagnostic)
        if state["proposal"]:
            self.proposal = Candidate.from_state_dict(state["proposal"], load_model, self.versions)

    def _handle_diagnosis(self, diagnosis: Diagnosis) -> None:
        cause, since, message, details = diagnosis.cause, diagnosis.since, diagnosis.message, diagnosis.details
        epsilon = self.versions.current.model.adversarial
        if cause == "labels":
            self._change_classes(diagnosis)
        elif cause == "attack":  # randomization costs less accuracy than hardening, so it is tried first
            self.log.add("attack", None, message, **details)
            self.monitor.skip_errors(0)
        elif cause == "persistent_attack":
            epsilon = max(TRAINING_EPSILON_FRACTION * self.settings.epsilon, epsilon or 0)
            if self.scheduler.add_task(TrainingTask("attack", since, epsilon=epsilon)):
                self.log.add("attack", None, message, **details)
                self.monitor.skip_errors(COOLDOWN_SAMPLE_COUNT)
        elif cause == "errors":
            self.monitor.skip_errors(0)
            task = TrainingTask("shift", since, epsilon=epsilon, is_confirmed=details.get("is_confirmed", True))
            if self.scheduler.add_task(task) and message:
                self.log.add("shift", None, message, **details)
        elif cause == "image_shift":
            self.log.add("shift", None, message, **details)
            task = TrainingTask("shift", since, epsilon=epsilon)
            # A shift that does not affect the familiarity needs no fine-tuning. Re-centering makes its own test.
            needs_update = UNFAMILIAR in details["signs"] or self.versions.current.is_frozen
            if needs_update and self.scheduler.add_task(task, replaces_idle=True):
                self.unlabeled.keep_latest(details["images"])
        elif cause != "merger" or not self.reported_mergers.issuperset(details["mergers"].items()):
            self.log.add("notice", None, message, **details)
            self.reported_mergers.update(details.get("mergers", {}).items())
            self.labeled.edit_labels({sample.sequence_number: None for sample in diagnosis.samples})
            if cause == "label_noise":
                self.monitor.skip_errors(COOLDOWN_SAMPLE_COUNT)

    def _change_classes(self, diagnosis: Diagnosis) -> None:
        change = ClassChange(self.versions.current, diagnosis, self.labeled.get_samples(), self.labeled.groups)
        if moves := change.observed_moves:
            parts = [f"'{old}' is now {format_name_list(new).replace(', ', ' or ')}" for old, new in moves.items()]
            parts[10:] = [f"and {len(parts) - 10} more"] * (len(parts) > 10)
            message = f"The labels have changed: {'; '.join(parts)}."
            self.log.add("drift", None, message, moves=moves, labels=len(change.fresh))
        for *groups, name in change.hierarchy.branches:
            if name in change.novel or (name in change.added and name in change.learned):
                count, group = count_labels(change.fresh)[name], f" in the group '{groups[-1]}'" if groups else ""
                message = f"A new class '{name}'{group}, from {count} images."
                self.log.add("new_class", None, message, name=name, groups=groups, images=count)
        for action in self.policy.select_actions(change):
            if candidate := action.run_steps(0):
                candidate.next_task = self.policy.create_next_task(change)
                if self._submit(candidate, self.policy.validate(candidate, None)):
                    return
        self.monitor.refuse_labels(change.added)

    def _train(self) -> bool:
        if not (action := self.scheduler.select_action()) or not (task := self.scheduler.task):
            return False
        if self.context.accuracy_floor is None and task.cause != "classes":
            version = self.versions.current
            accuracy = measure_clean_accuracy(version.model, version.extractor, self.context.split_samples()[1])[0]
            self.context.accuracy_floor = accuracy - (1 - BUDGET_RESERVE) * self.settings.clean_budget
        if candidate := action.run_steps(self.settings.steps_per_round):
            is_valid = self._submit(candidate, self.policy.validate(candidate, task))
            task.validated_step_count, task.failure_count = task.step_count, 0 if is_valid else task.failure_count + 1
            if self.policy.is_finished(task):
                self._finish_task()
        return True

    def _finish_task(self) -> None:
        """The errors that remain become the new reference."""
        self.scheduler.finish_task()
        self.monitor.reset(COOLDOWN_SAMPLE_COUNT)

    def _submit(self, candidate: Candidate, verdict: Verdict) -> bool:
        """Drop, propose or commit `candidate`, and return whether it is valid."""
        candidate.details |= verdict.details
        if not verdict.objection:
            self.policy.calibrate_(candidate)
            if verdict.samples is not None:
                verdict = validate_answers(candidate, self.versions.current, verdict.samples)
        candidate.description += verdict.summary
        candidate.details |= verdict.details
        if verdict.objection:
            self._log_outcome("dropped", candidate, f" Dropped: {verdict.objection}.")
            return False
        if self.settings.watch_only:
            self.proposal = candidate
            self._log_outcome("proposed", candidate, " It waits for approval.")
        else:
            self.commit(candidate)
        return True

    def _log_outcome(self, kind: Kind, candidate: Candidate, suffix: str = "") -> None:
        self.log.add(kind, candidate.rung, f"{candidate.description}.{suffix}", **candidate.details)

    def _serve(self, model: Classifier, extractor: FeatureExtractor, is_intermediate: bool = False) -> None:
        if not is_intermediate or model.replay is None:
            self._attach_replay(model, extractor)
        self.versions.serve(model, extractor)
        self.recovery_failed = False
        if not self.scheduler.is_repairing:
            self._fit_diagnostic()

    def _attach_replay(self, model: Classifier, extractor: FeatureExtractor) -> None:
        if not self.context.has_replay:
            return
        class_count, parts, features = len(model.classes), [], []
        max_count = max(class_count, REPLAY_BYTES // self._image_bytes)
        counts = REPLAY_PER_CLASS * class_count, max(DIAGNOSTIC_IMAGE_COUNTS[model.preset], class_count)
        for samples, count in zip(split_samples(self.labeled.get_samples(), model), counts, strict=True):
            samples = select_balanced(samples, min(count, max_count))
            empty = torch.empty(0, 3, *model.encoder.config.source_size, dtype=torch.uint8)
            parts.append(LabeledImages(stack_pixels(samples) if samples else empty, stack_labels(samples, model).cpu()))
            features += [extractor(samples).cpu()] if model.encoder.config.frozen else []
        model.replay, model.replay_fingerprint = Replay(*parts), None
        model.replay_features = ReplayFeatures(model.replay.fingerprint, *features) if features else None

    def _fit_diagnostic(self) -> None:
        version, validation = self.versions.current, self.context.split_samples()[1]
        has_samples = self.context.has_replay and validation
        self.diagnostic = DiagnosticLoss(version.model, version.extractor, validation) if has_samples else None

    def _check_weights(self) -> bool:
        """Scan and repair every weight, or without parity evaluate the diagnostic loss."""
        version, diagnostic = self.versions.current, self.diagnostic
        if not version.repair_weights() or self.recovery_failed or self.scheduler.is_repairing:
            return False
        if self.settings.parity or diagnostic is None:
            return True
        if (excess := diagnostic.compute_excess(version.model, version.extractor)) <= diagnostic.alpha:
            return True
        version.serving_modules[-1].is_unrecoverable = self.policy.refuses_when_damaged
        self.log.add("fault", None, f"The diagnostic loss rose by {excess:.3g}, past α = {diagnostic.alpha:.3g}.")
        return False

    def _repair_weights(self) -> bool:
        """Run one round on weights that cannot be restored exactly, and return whether more work is due."""
        version, diagnostic = self.versions.current, self.diagnostic
        if version.health != "sound" and not (version.diagnosed_weights and version.diagnosed_weights.check().intact):
            version.lowest_trusted_level, version.diagnosed_weights = None, WeightGuard(version.serving)
            level = diagnostic.find_lowest_trusted_level(version.serving, version.extractor) if diagnostic else None
            message = f"Answering with groups only, from level {level} up." if level else "Refusing every image."
            version.lowest_trusted_level = level
            self.log.add("degraded", 4, message, level=level)
        if self.recovery_failed or (self.proposal and self.proposal.is_repair):
            return False
        self.proposal = None  # it may share the damaged weights
        verdict = Verdict("there is no replay file, or fine_tune is False")
        if diagnostic and self.settings.fine_tune:
            candidate = self.scheduler.start_repair(diagnostic).run_steps(self.settings.steps_per_round)
            assert candidate is not None
            max_steps = 0 if version.is_frozen else min(MAX_REPAIR_STEP_COUNT, self.settings.max_steps)
            candidate.is_repair, is_last = True, candidate.details["steps"] >= max_steps
            if not (verdict := validate_repair(candidate, diagnostic, is_last)).objection:
                candidate.is_intermediate = False
                self.scheduler.finish_task()
                return self._submit(candidate, verdict)
            if candidate.is_intermediate:
                self.commit(candidate)
            if not is_last:
                return True
            self.scheduler.finish_task()
        self.recovery_failed = True
        self.log.add("dropped", 3, f"The damage cannot be repaired: {verdict.objection}. Load the model again.")
        return False

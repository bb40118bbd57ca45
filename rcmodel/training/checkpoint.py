"""Checkpoints, from which the same command resumes an interrupted training run."""

import time
from pathlib import Path

from rcmodel.errors import InputError
from rcmodel.io.tensor_file import read_tensors, write_tensors
from rcmodel.progress import log
from rcmodel.training.step import Step

OPTIMIZER_PREFIX = "optimizer."
MIN_SAVE_INTERVAL, MAX_SAVE_INTERVAL = 2.0, 120.0  # seconds
SAVE_INTERVAL_FACTOR = 100  # the interval as a multiple of one save's duration


class Checkpoint:
    """The checkpoint of the run whose data and settings have the hexadecimal `fingerprint`.

    If `path` holds any other file, that file is left unchanged, and `self.path` is `path` with a fingerprint suffix.
    """

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.path = path.with_name(f"{path.name}-{fingerprint[:12]}")
        self._next_save_time = time.monotonic() + MIN_SAVE_INTERVAL
        if self.path.exists():
            return
        if path.exists() and (reason := self._find_mismatch(path)):
            log.warning("Starting again: %s. That file is kept; delete it if you do not need it.", reason)
        else:
            self.path = path

    def restore(self, step: Step) -> int:
        """Load the model and the optimiser into `step`, and return the number of completed steps."""
        if not self.path.exists():
            return 0
        try:
            tensors, config = read_tensors(self.path, "checkpoint")
        except InputError as error:
            log.warning("Starting again: %s", error)
            return 0
        optimizer_keys = [key for key in tensors if key.startswith(OPTIMIZER_PREFIX)]
        step.load_moments({key.removeprefix(OPTIMIZER_PREFIX): tensors.pop(key) for key in optimizer_keys})
        step.objective.load_state_dict(tensors)
        log.info("Resuming after step %d.", config["done"])
        return int(config["done"])

    def save_if_due(self, step: Step, completed_step_count: int) -> None:
        if (start_time := time.monotonic()) < self._next_save_time:
            return
        tensors = {OPTIMIZER_PREFIX + key: tensor for key, tensor in step.get_moments().items()}
        config = {"fingerprint": self.fingerprint, "done": completed_step_count}
        write_tensors(self.path, "checkpoint", tensors | step.objective.state_dict(), config)
        interval = min(SAVE_INTERVAL_FACTOR * (time.monotonic() - start_time), MAX_SAVE_INTERVAL)
        self._next_save_time = time.monotonic() + max(MIN_SAVE_INTERVAL, interval)

    def _find_mismatch(self, path: Path) -> str | None:
        """Return why `path` is not this run's checkpoint, or None if it is."""
        try:
            _, config = read_tensors(path, "checkpoint")
        except InputError as error:
            return str(error)
        return None if config["fingerprint"] == self.fingerprint else f"{path} is from other images or settings"

"""The state directory: its lock, its database, and the runtime's checkpoint.

A checkpoint is written under a new name, and becomes current when the database commits that name.
"""

import hashlib
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from rcmodel.errors import InputError
from rcmodel.model import Classifier, load
from rcmodel.runtime import Event, Runtime
from rcmodel.server.database import Checkpoint, Database
from rcmodel.server.publishing import get_model_path, publish_attack_state, publish_model
from rcmodel.server.settings import MEGABYTE, ServerSettings

CHECKPOINT_PATTERN = "checkpoint-" + "[0-9a-f]" * 16 + ".safetensors"


class StateDirectory:
    def __init__(self, path: Path, model_path: Path, settings: ServerSettings) -> None:
        self.path, self.published_directory = path, path / "published"
        if model_path.is_dir():
            raise InputError(f"the model must be a file, but {model_path} is a directory; only --replica follows one")
        with model_path.open("rb") as file:
            self._model_digest = hashlib.file_digest(file, "sha256").hexdigest()
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(path / "lock", blocking=False, thread_local=False))
            except Timeout:
                raise InputError(f"the state directory {path} is in use by another server") from None
            self.database = Database(path / "state.sqlite", settings.disk_budget * MEGABYTE)
            stack.callback(self.database.close)
            model = load(model_path, device=settings.device)
            # An update discards the estimate, so that of the first model serves for every version.
            self.expected_rejected_fraction = model.expected.rejected.value if model.expected else model.rejection or 0
            self.runtime = self._open_runtime(model, model_path, settings)
            self.close = stack.pop_all().close

    def get_label_sequence(self) -> int:
        """Return the sequence number of the last label that the checkpoint includes."""
        checkpoint = self.database.get_checkpoint()
        return checkpoint.label_sequence if checkpoint else 0

    def save_checkpoint(self, label_sequence: int, events: Sequence[Event]) -> None:
        checkpoint = Checkpoint(f"checkpoint-{secrets.token_hex(8)}.safetensors", label_sequence, self._model_digest)
        try:
            self.runtime.save(self.path / checkpoint.file_name)
            self.database.commit_history(self.runtime.version, self.runtime.classes, events, checkpoint)
        finally:
            self._remove_stale_checkpoints()

    def publish_version(self) -> None:
        """Call it only for a version that has a checkpoint, so that no published version is lost in a crash."""
        if not get_model_path(self.published_directory, self.runtime.version).exists():
            publish_model(self.runtime.model, self.runtime.version, self.published_directory)
        publish_attack_state(self.runtime.is_under_attack, self.published_directory)

    def _open_runtime(self, model: Classifier, model_path: Path, settings: ServerSettings) -> Runtime:
        if (checkpoint := self.database.get_checkpoint()) is None:
            if any(self.published_directory.glob("model-*")):
                raise InputError(
                    f"{self.path} has published models, but its state.sqlite is missing or empty; restore that file, "
                    "or pass a new state directory"
                )
            self.runtime = Runtime(model, settings.runtime)
            self.save_checkpoint(0, [])
            return self.runtime
        if checkpoint.model_digest != self._model_digest:
            raise InputError(
                f"the state directory {self.path} was created for another model than {model_path}; pass the original "
                "model to continue, or a new state directory to serve this one"
            )
        runtime = Runtime.load(self.path / checkpoint.file_name, device=settings.device, settings=settings.runtime)
        self._remove_stale_checkpoints()
        return runtime

    def _remove_stale_checkpoints(self) -> None:
        current = self.database.get_checkpoint()
        for path in self.path.glob(CHECKPOINT_PATTERN):
            if current is None or path.name != current.file_name:
                path.unlink()

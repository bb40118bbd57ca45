"""Atomic file writes."""

import os
import secrets
import shutil
import signal
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from rcmodel.errors import InputError

PathLike = str | os.PathLike[str]

PARTIAL_FILE_PATTERN = ".partial-" + "[0-9a-f]" * 8 + "*"
# A directory is scanned for abandoned files again after this multiple of the last scan's duration, so that writing
# many files into one directory takes linear time.
SCAN_INTERVAL_FACTOR = 20


@dataclass
class _Transaction:
    renames: list[tuple[Path, Path]] = field(default_factory=list)  # (partial file, destination)
    cleanup: ExitStack = field(default_factory=ExitStack)


_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)
_next_scan_times: dict[Path, float] = {}


def check_writable(path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Raise InputError if `path` cannot be written, is read-only, or is the same file as a path in `inputs`.

    Call it before long work. It also creates the directory of `path` and removes abandoned partial files from it.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory; pass the path of a file")
    if any(isinstance(other, str | os.PathLike) and _is_same_file(path, Path(other)) for other in inputs):
        raise InputError(f"{path} is also an input; write to another file")
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file; write to another file")
        # A rename ignores the destination's permissions, and os.access ignores them for root.
        if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            raise InputError(f"{path} is read-only; make it writable, or write to another file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write in {path.parent}: {error.strerror}") from error
    _remove_abandoned_files(path.parent)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block raises no exception.

    An existing file's permissions are preserved. An OSError from writing names `path`.
    """
    path = Path(path)
    check_writable(path)
    with _join_transaction() as transaction:
        partial_path = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
        try:
            transaction.cleanup.enter_context(_create_partial_file(partial_path, 0o600 if path.exists() else 0o666))
            yield partial_path
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_permissions(path, partial_path)
        except OSError as error:
            if error.errno is None or error.filename not in (None, str(partial_path), partial_path):
                raise
            raise OSError(error.errno, error.strerror, str(path)) from error
        transaction.renames.append((partial_path, path))


@contextmanager
def replace_files_together() -> Iterator[None]:
    """Defer the rename of each `atomic_path` in the block until all files are written; an exception replaces none.

    The renames run in order, with SIGINT and SIGTERM deferred.
    """
    with _join_transaction():
        yield


@contextmanager
def _join_transaction() -> Iterator[_Transaction]:
    if (outer := _transaction.get()) is not None:
        yield outer
        return
    transaction = _Transaction()
    with transaction.cleanup:
        transaction.cleanup.callback(_transaction.reset, _transaction.set(transaction))
        yield transaction
        with _defer_signals():
            for partial_path, path in transaction.renames:
                partial_path.replace(path)
        for directory in {path.parent for _, path in transaction.renames}:
            _sync_directory(directory)


@contextmanager
def _defer_signals() -> Iterator[None]:
    received: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only this thread runs signal handlers
                for number in (signal.SIGINT, signal.SIGTERM):
                    if (handler := signal.getsignal(number)) is not None:
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, lambda signal_number, _: received.append(signal_number))
            yield
    finally:
        for received_number in received:
            signal.raise_signal(received_number)


@contextmanager
def _create_partial_file(path: Path, mode: int) -> Iterator[None]:
    """Create `path` and lock it until the block ends. The kernel releases the lock if the process is killed."""
    with ExitStack() as stack:
        stack.callback(path.unlink, missing_ok=True)
        while sys.platform != "win32":  # Windows cannot rename an open file
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # on a file system without locks, no other process removes the file
                _lock_file(descriptor, blocking=True)
            if path.exists():  # otherwise another process removed it before it was locked
                break
        yield


def _lock_file(descriptor: int, blocking: bool) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))


def _remove_abandoned_files(directory: Path) -> None:
    """Remove the partial files in `directory` that no running process has locked."""
    if sys.platform == "win32" or (start := time.monotonic()) < _next_scan_times.get(directory, 0):
        return
    start_cpu_time = time.thread_time()
    for path in directory.glob(PARTIAL_FILE_PATTERN):
        with suppress(OSError), path.open("rb+") as file:
            _lock_file(file.fileno(), blocking=False)
            path.unlink()
    _next_scan_times[directory] = start + SCAN_INTERVAL_FACTOR * (time.thread_time() - start_cpu_time)


def _copy_permissions(source: Path, destination: Path) -> None:
    if not source.exists():
        return
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32":
        with suppress(OSError):  # only root may change the owner
            shutil.chown(destination, user=status.st_uid)
        with suppress(OSError):
            shutil.chown(destination, group=status.st_gid)
        if destination.stat().st_gid != status.st_gid:  # the group bits would apply to another group
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(destination.stat().st_mode) != mode:  # FAT and some network file systems refuse chmod
        destination.chmod(mode)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network file systems cannot sync a directory."""
    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


def _is_same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second))

"""Predictions for the image files that a camera writes into a directory. The files are never modified.

The directory is polled, because change notifications do not cross network file systems.
"""

import asyncio
import os
import signal
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import IO

from rcmodel.data.decoding import SUFFIXES
from rcmodel.errors import InputError
from rcmodel.server.database import Row
from rcmodel.server.prediction_service import OverloadError, PredictionService, Upload
from rcmodel.server.settings import MEGABYTE

POLL_INTERVAL = 0.25  # seconds
SCAN_INTERVAL_FACTOR = 10  # times the duration of a scan, which bounds the cost of a large directory
SETTLE_TIME = 1.0  # seconds for which a file's size and modification time must stay the same
ERROR_TIMEOUT = 10.0  # seconds for which an unreadable file may be one whose remote writer has stalled
CHUNK_SIZE = 8


def format_signature(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def is_open_for_writing(file: IO[bytes]) -> bool:
    """Linux refuses a read lease on a file that has a writer. Where leases are unavailable, return False."""
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would send SIGIO, which terminates
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


class DirectoryWatcher:
    """Calls `on_result` with the row of each new or changed file. The database remembers them across restarts."""

    def __init__(self, directory: Path, service: PredictionService, on_result: Callable[[Row], None]) -> None:
        self._directory, self._service, self._on_result = directory.resolve(), service, on_result
        self._finished = service.database.get_watched_files() if service.database else {}
        self._first_seen: dict[tuple[bytes, str], float] = {}  # by path and signature
        self._errors: dict[tuple[bytes, str], Row] = {}  # not yet reported

    async def run_scans(self) -> None:
        while True:
            start = time.monotonic()
            try:
                files = await asyncio.to_thread(self._scan_directory)
                interval = max(POLL_INTERVAL, SCAN_INTERVAL_FACTOR * (time.monotonic() - start))
                with suppress(OverloadError):  # the files are read again after the next scan
                    await self._process_files(files)
                self._service.set_problem("Watching the directory", None)
            except Exception as error:
                interval = SETTLE_TIME
                self._service.set_problem("Watching the directory", error)
            await asyncio.sleep(interval)

    def _scan_directory(self) -> dict[bytes, str]:
        """Return the signature of each image file, oldest first. Hidden files and directories are skipped."""

        def raise_unless_removed(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError) or not self._directory.is_dir():
                raise error

        statuses = {}
        for root, directories, names in os.walk(self._directory, onerror=raise_unless_removed):
            directories[:] = [name for name in directories if not name.startswith(".")]
            for name in names:
                if not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES:
                    path = os.fsencode(os.path.join(root, name))
                    with suppress(FileNotFoundError):
                        statuses[path] = os.stat(path)
        ordered = sorted(statuses.items(), key=lambda item: (item[1].st_mtime_ns, item[0]))
        return {path: format_signature(status) for path, status in ordered if stat.S_ISREG(status.st_mode)}

    async def _process_files(self, files: dict[bytes, str]) -> None:
        now = time.monotonic()
        new = [(path, signature) for path, signature in files.items() if self._finished.get(path) != signature]
        self._first_seen = {key: self._first_seen.get(key, now) for key in new}
        self._errors = {key: row for key, row in self._errors.items() if key in self._first_seen}
        await self._finish_files({}, [path for path in self._finished if path not in files])
        if expired := {key: row for key, row in self._errors.items() if now - self._first_seen[key] >= ERROR_TIMEOUT}:
            await self._service.count_unreadable(len(expired))
            await self._finish_files(expired, [])
        settled = [key for key in new if now - self._first_seen[key] >= SETTLE_TIME and key not in self._errors]
        for chunk in batched(settled, CHUNK_SIZE):
            uploads = {}
            for key in chunk:
                name = key[0].decode(errors="replace")
                try:
                    if (content := await asyncio.to_thread(self._read_complete_file, *key)) is not None:
                        uploads[key] = Upload(name, content)
                except (InputError, OSError) as error:
                    self._errors[key] = {
                        "path": name,
                        "error": str(error),
                        "id": None,
                        "version": self._service.version,
                    }
            if uploads:
                rows = await self._service.predict(list(uploads.values()), counts_unreadable=False)
                results = dict(zip(uploads, rows, strict=True))
                self._errors |= {key: row for key, row in results.items() if "error" in row}
                await self._finish_files({key: row for key, row in results.items() if "error" not in row}, [])

    def _read_complete_file(self, path: bytes, signature: str) -> bytes | None:
        """Return None if the file has a writer, or has changed since the scan."""
        max_upload = self._service.settings.max_upload
        with open(path, "rb") as file:
            if is_open_for_writing(file):
                return None
            if os.fstat(file.fileno()).st_size > max_upload * MEGABYTE:
                raise InputError(f"the file exceeds max_upload={max_upload} MB")
            content = file.read(max_upload * MEGABYTE)
            return content if format_signature(os.fstat(file.fileno())) == signature else None

    async def _finish_files(self, results: dict[tuple[bytes, str], Row], removed_paths: list[bytes]) -> None:
        for row in results.values():
            await asyncio.to_thread(self._on_result, row)  # a full pipe must not block the event loop
        signatures = dict(results.keys())
        self._finished |= signatures
        for path in removed_paths:
            del self._finished[path]
        if self._service.database and (signatures or removed_paths):
            await asyncio.to_thread(self._service.database.update_watched_files, signatures, removed_paths)

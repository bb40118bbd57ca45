"""Finished jobs, one file each, so that a run can resume and several processes can divide it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from torch import distributed

from rcmodel.distributed import get_rank_and_world_size
from rcmodel.io.files import atomic_path
from rcmodel.io.json_conversion import convert_to_json, format_json
from rcmodel.progress import log, progress

FORMAT_VERSION = 2  # an entry of another version is computed again
GATHER_TIMEOUT = timedelta(days=30)  # for a process that has finished its jobs


class Job(NamedTuple):
    run: Callable[[], Any]
    is_cacheable: bool = True  # false if it runs a user's function, which may have changed since the last run


@dataclass(frozen=True)
class JobCache:
    """`fingerprint` identifies the model, the images and the settings. An entry with another one is ignored."""

    directory: Path
    fingerprint: str

    def read_entry(self, name: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):
            entry = json.loads(self._get_path(name).read_bytes())
            if (entry["format_version"], entry["fingerprint"]) == (FORMAT_VERSION, self.fingerprint):
                return entry
        return None

    def write_entry(self, name: str, value: Any) -> None:
        entry = {"format_version": FORMAT_VERSION, "fingerprint": self.fingerprint, "value": value}
        with atomic_path(self._get_path(name)) as partial_path:
            partial_path.write_text(format_json(entry, allow_nan=True))

    def remove_entries(self, names: list[str]) -> None:
        for name in names:
            self._get_path(name).unlink(missing_ok=True)
        with suppress(OSError):  # the directory still has another run's entries
            self.directory.rmdir()

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{quote(name, safe='')}.json"


def run_job(name: str, job: Job, cache: JobCache | None) -> Any:
    """Return the job's result as JSON data, from `cache` if it is there."""
    cache = cache if job.is_cacheable else None
    if cache and (entry := cache.read_entry(name)):
        return entry["value"]
    value = convert_to_json(job.run(), allow_nan=True)
    if cache:
        cache.write_entry(name, value)
    return value


def run_jobs(jobs: Mapping[str, Job], cache: JobCache | None, outputs: dict[str, Any]) -> None:
    """Add each result to `outputs` as it finishes, so that they survive an exception.

    Under torchrun the processes take the jobs in turn, and each receives every result at the end.
    """
    rank, world_size = get_rank_and_world_size()
    group: Any = distributed.new_group(backend="gloo", timeout=GATHER_TIMEOUT) if world_size > 1 else None
    names = list(jobs)[rank::world_size]
    for name in names:
        if cache and jobs[name].is_cacheable and (entry := cache.read_entry(name)):
            outputs[name] = entry["value"]
    pending = [name for name in names if name not in outputs]
    if cached_count := len(names) - len(pending):
        log.info("Resuming: %d of %d jobs are already done.", cached_count, len(names))
    with progress("Stressing", total=len(names), initial=cached_count, unit=" jobs") as progress_bar:
        for name in pending:
            progress_bar.set_postfix_str(name, refresh=False)
            outputs[name] = run_job(name, jobs[name], cache)
            progress_bar.update()
    if group is not None:
        gathered: list[Any] = [None] * world_size
        distributed.all_gather_object(gathered, outputs, group)
        for part in gathered:
            outputs.update(part)


def wait_for_processes() -> None:
    if distributed.is_initialized():
        distributed.barrier()

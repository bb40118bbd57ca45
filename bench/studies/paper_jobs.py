"""Jobs that any number of processes divide through one directory. A killed process leaves no lock behind."""

import fcntl
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path

import torch

RUN_START_TIME = time.time()


@dataclass(frozen=True)
class Job:
    """`run` writes `path` atomically. The job is done once that exists."""

    path: Path
    run: Callable[[], None] = field(compare=False)
    dependencies: tuple["Job", ...] = field(default=(), compare=False)

    @property
    def error_path(self) -> Path:
        return self.path.with_suffix(".error")

    @property
    def has_raised(self) -> bool:
        """Whether it raised in this run. The next run retries it."""
        return self.error_path.exists() and self.error_path.stat().st_mtime >= RUN_START_TIME

    @property
    def has_failed(self) -> bool:
        return not self.path.exists() and (self.has_raised or any(job.has_failed for job in self.dependencies))


def run_jobs(jobs: Sequence[Job], seconds: float) -> None:
    """Repeatedly run the first job that is ready and unlocked. Start none after `seconds`."""
    pending = dict.fromkeys(jobs)
    while pending and time.time() - RUN_START_TIME < seconds:
        exists, has_failed = cache(Path.exists), cache(attrgetter("has_failed"))  # many jobs share dependencies
        for job in list(pending):
            if exists(job.path) or job.has_raised or any(map(has_failed, job.dependencies)):
                del pending[job]
            elif all(exists(other.path) for other in job.dependencies) and _run_if_unlocked(job):
                break
        else:
            time.sleep(0.2)


def _run_if_unlocked(job: Job) -> bool:
    job.path.parent.mkdir(parents=True, exist_ok=True)
    with job.path.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if not (job.path.exists() or job.has_failed):
            _run_job(job)
    return True


def _run_job(job: Job) -> None:
    start_time = time.time()
    try:
        job.run()
    except Exception:
        job.error_path.write_text(traceback.format_exc())
        print(f"FAILED {job.path.name}\n{traceback.format_exc(-3)}", file=sys.stderr, flush=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after a device-side assertion this ends the process, which would fail every job
    else:
        job.error_path.unlink(missing_ok=True)
        print(
            f"{time.time() - RUN_START_TIME:5.0f} s  {job.path.stem} took {time.time() - start_time:.1f} s",
            file=sys.stderr,
        )

"""The package's logger, and progress bars that are shown while that logger is enabled for INFO."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("rcmodel")


def progress(description: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a bar on standard error that appears after two seconds, and redraws every 15 s when redirected."""
    interval = 0.2 if sys.stderr.isatty() else 15
    is_hidden = not (log.isEnabledFor(logging.INFO) and log.filter(logging.makeLogRecord({"levelno": logging.INFO})))
    return tqdm(items, description, delay=2, mininterval=interval, maxinterval=60, disable=is_hidden, **options)

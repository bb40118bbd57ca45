import logging

import pytest

from rcmodel.progress import log


@pytest.fixture
def log_messages():
    """The warnings that rcmodel logs during a test."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)

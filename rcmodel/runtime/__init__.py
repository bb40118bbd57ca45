"""The classifier in operation: it monitors a stream, diagnoses changes, and applies validated updates."""

from rcmodel.runtime.active_learning import write_queries
from rcmodel.runtime.events import Event
from rcmodel.runtime.offline_adaptation import Adaptation, adapt
from rcmodel.runtime.runtime import Answers, Runtime
from rcmodel.runtime.serving_copy import DamagedError
from rcmodel.runtime.settings import RuntimeSettings

__all__ = ["Adaptation", "Answers", "DamagedError", "Event", "Runtime", "RuntimeSettings", "adapt", "write_queries"]

"""The log of the runtime's findings and updates."""

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

from rcmodel.io.state_file import State, Stateful, select_state

MAX_EVENT_COUNT = 10_000

Finding = Literal["fault", "new_class", "drift", "shift", "attack"]
Kind = Finding | Literal["updated", "dropped", "proposed", "undone", "degraded", "notice"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    rung: int | None  # the recovery level: 1 exact repair, 2 head update, 3 fine-tuning, 4 degraded answers
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    round: int = 0  # the number of rounds started when it was logged

    def as_json(self) -> dict[str, Any]:
        return select_state(self, "kind rung message details round")


class EventLog(Stateful):
    """The latest events. Thread-safe."""

    def __init__(self) -> None:
        self.round = 0
        self._events: deque[Event] = deque(maxlen=MAX_EVENT_COUNT)
        self._unreported: deque[Event] = deque(maxlen=MAX_EVENT_COUNT)
        self._lock = threading.Lock()

    def add(self, kind: Kind, rung: int | None, message: str, **details: Any) -> None:
        self._events.append(event := Event(kind, rung, message, details, self.round))
        self._unreported.append(event)

    def get_events(self) -> list[Event]:
        return list(self._events.copy())

    def pop_unreported(self) -> list[Event]:
        with self._lock:
            return [self._unreported.popleft() for _ in range(len(self._unreported))]

    def state_dict(self) -> State:
        return {"events": [event.as_json() for event in self.get_events()], "round": self.round}

    def load_state_dict(self, state: State) -> None:
        self._events.extend(Event(**event) for event in state["events"])
        self.round = state["round"]

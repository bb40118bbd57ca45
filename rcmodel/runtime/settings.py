"""The settings of a runtime."""

from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from rcmodel.errors import InputError, check_ranges
from rcmodel.io.state_file import State, select_state
from rcmodel.training.semi_supervised import UnlabeledWeights

STORED_KEYS = """watch_only kept_versions parity scan_bytes labeled_per_class unlabeled_images buffer_bytes
new_class_images label_noise false_alarms fine_tune steps_per_round max_steps batch_size learning_rate unlabeled_share
epsilon clean_budget randomize policy seed"""


@dataclass(frozen=True)
class RuntimeSettings:
    watch_only: bool = False  # propose each update, and apply it only on `approve`
    parity: bool = True  # if False, only the diagnostic loss detects faults
    scan_bytes: int | None = None  # per guarded module and call; None scans every weight for every batch
    labeled_per_class: int = 1000
    unlabeled_images: int = 2048  # the capacity of each queue: recent, accepted, rejected
    buffer_bytes: int = 256 << 20  # lowers both capacities for large images
    new_class_images: int = 5
    label_noise: float = 0.05  # the fraction of wrong labels that raises no alarm
    false_alarms: float = 1e-6  # per detector and image of an undisturbed stream
    fine_tune: bool = True
    steps_per_round: int = 4
    max_steps: int = 768  # per fine-tuning task
    batch_size: int = 128  # reduced for large images
    learning_rate: float | None = None  # None selects it by backbone
    unlabeled_share: float = 0.5  # unlabeled images per labeled image in a batch
    unlabeled: UnlabeledWeights = field(default_factory=lambda: UnlabeledWeights(outside=0.5))
    epsilon: float = 3 / 255  # the strongest attack to harden against
    clean_budget: float = 0.03  # the accuracy on the replay images that hardening or a shift update may cost
    policy: Literal["default", "paper"] = "default"
    seed: int = 0
    kept_versions: int = 3  # the number of updates that `undo` can revert
    randomize: bool = True  # randomize inference while under attack

    def __post_init__(self) -> None:
        if self.policy not in ("default", "paper"):
            raise InputError(f"policy must be 'default' or 'paper', got {self.policy!r}")
        counts = "scan_bytes", "unlabeled_images", "buffer_bytes", "steps_per_round", "max_steps"
        ranges: dict[str, tuple[float, float]] = {
            **dict.fromkeys(counts, (1, 1 << 62)),
            "labeled_per_class": (10, 1 << 20),
            "new_class_images": (1, self.labeled_per_class),
            "label_noise": (0, 0.4),
            "false_alarms": (1e-30, 0.1),
            "batch_size": (2, 1 << 16),
            "learning_rate": (1e-9, 1),
            "unlabeled_share": (0, 8),
            "epsilon": (1e-6, 1),
            "clean_budget": (0, 1),
            "seed": (0, 2**63 - 1),
            "kept_versions": (0, 100),
        }
        check_ranges(self, ranges)

    @classmethod
    def paper(cls, **changes: Any) -> "RuntimeSettings":
        """Return the settings of the paper's recipe, for comparison. See `PaperPolicy`."""
        recipe: dict[str, Any] = {"policy": "paper", "parity": False, "labeled_per_class": 100, "new_class_images": 1}
        recipe |= {"steps_per_round": 1, "max_steps": 200, "unlabeled_share": 0.1, "unlabeled": UnlabeledWeights()}
        return cls(**recipe | changes)

    def state_dict(self) -> State:
        return select_state(self, STORED_KEYS) | {"unlabeled": astuple(self.unlabeled)}

    @classmethod
    def from_state_dict(cls, state: State) -> "RuntimeSettings":
        state = state | {"unlabeled": UnlabeledWeights(*state["unlabeled"])}
        return cls(**state)

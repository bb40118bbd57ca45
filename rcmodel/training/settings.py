"""The settings of `train`."""

from dataclasses import dataclass
from typing import Literal

from rcmodel.errors import InputError, check_ranges
from rcmodel.model.rejection import check_rejection_rate
from rcmodel.training.losses import PAPER_LOSS, LossSettings

PRESETS = {"default": LossSettings(), "paper": PAPER_LOSS}
RECIPES = "auto", "frozen", "fine-tune"
MAX_SIZE = 2048
MAX_FEATURES = 4096


@dataclass(frozen=True)
class TrainSettings:
    """A setting that is None is chosen from the data and the machine."""

    epochs: int | None = None
    size: int | None = None  # the side of a square with as many pixels as the backbone's input
    batch_size: int | None = None
    learning_rate: float | None = None
    features: int | None = None  # N
    flips: bool | None = None  # None: used if held-out folds show no harm
    colour: bool | None = None  # likewise
    rejection: float | None = None  # the fraction of known images to leave without a class
    adversarial: float | None = None  # ε
    adversarial_steps: int = 1
    preset: str = "default"
    loss: LossSettings | None = None  # overrides the preset's
    precision: Literal["bf16", "fp32"] | None = None
    device: str | None = None
    seed: int = 0
    recipe: str = "auto"
    max_error: float | None = None  # the bound on the wrong fraction of the answers given
    bands: tuple[int, ...] | None = None
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        check_rejection_rate(self.rejection or 0)
        ranges: dict[str, tuple[float, float]] = {
            "epochs": (1, 100_000),
            "size": (8, MAX_SIZE),
            "batch_size": (2, 1 << 20),
            "learning_rate": (1e-9, 1),
            "features": (2, MAX_FEATURES),
            "adversarial": (1e-6, 1),
            "adversarial_steps": (1, 1000),
            "seed": (0, 2**63 - 1),
        }
        check_ranges(self, ranges)
        if self.max_error is not None and not 0 < self.max_error < 1:
            raise InputError(f"max_error must be a fraction in (0, 1), such as 0.01, got {self.max_error}")
        if self.preset not in PRESETS:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, got '{self.preset}'")
        if self.recipe not in RECIPES:
            raise InputError(f"recipe must be one of {', '.join(RECIPES)}, got '{self.recipe}'")
        if self.precision not in (None, "bf16", "fp32"):
            raise InputError(f"precision must be bf16 or fp32, got '{self.precision}'")

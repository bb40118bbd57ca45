"""The size of a stress test. It follows from the model's operation count and never from a clock, so runs repeat."""

from bisect import bisect_left
from dataclasses import asdict, dataclass, replace

from rcmodel.attacks.epsilon import DEFAULT_EPSILON
from rcmodel.errors import InputError, check_count

MIN_VALUES = {"queries": 3, "scoring": 2, "attacked": 2, "batch": 2}  # the minimum of every other count is 1


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of `--full`, with the paper's periods."""

    calm: int = 50  # iterations before a disturbance
    control: int = 200  # iterations after it: the control period
    batch: int = 128  # images per iteration, and per step of fine-tuning
    adapting: int = 15_000  # maximum number of images that the stream draws from
    scoring: int = 2000  # maximum number of images in a scenario's score
    attacked: int = 256  # the same under attack
    points: int = 24  # scores per control period, for a model that changes at every iteration
    seeds: int = 3  # trials per scenario
    attack_seeds: int = 3  # trials per attack scenario, which cost most
    fault_seeds: int = 30  # trials per bit-fault scenario, which vary most
    queries: int = 500  # CMA-ES queries per image
    steps: int = 10  # PGD steps
    intervals: int = 30  # attacked intervals of the reliability study
    flips: int = 2000  # single-bit flips per fault campaign
    epsilon: float = DEFAULT_EPSILON  # of each attack that sets none
    max_image_count: int = 20_000  # images read; all of them count in the undisturbed accuracy
    corruption_image_count: int = 2000  # images per corruption and severity
    guard_flip_count: int = 4000  # flips behind the guard's diagnostic coverage; 3,688 can show 99.9%

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "epsilon":
                check_count(name, value, MIN_VALUES.get(name, 1))
        if not 0.999 / 255 <= self.epsilon <= 0.75:
            raise InputError(
                f"epsilon must be from 1/255 to 0.75, as attacked images have 8 bits, got {self.epsilon:g}"
            )

    def with_seeds(self, count: int) -> "Sizes":
        return replace(self, seeds=count, attack_seeds=count, fault_seeds=count)

    def __str__(self) -> str:
        return (
            f"{self.calm} undisturbed iterations and a control period of {self.control}, in batches of {self.batch}; "
            f"scores on up to {self.scoring:,} images, {self.attacked:,} under attack and "
            f"{self.corruption_image_count:,} under corruption; CMA-ES with {self.queries} queries and PGD with "
            f"{self.steps} steps; {self.flips:,} flips per campaign; trials: {self.fault_seeds} for bit faults, "
            f"{self.attack_seeds} for attacks and {self.seeds} for the rest"
        )


# Upper limits of the cost tiers, in floating-point operations per image. Examples: a network for digits; a ResNet-18 at
# 96 px (6.7e8); a ResNet-50 at 224 px (8.2e9). A vision transformer on photographs is above the last.
TIER_MAX_FLOPS = 5e7, 8e8, 1e10
STATIC_TRIAL_COUNT = 5  # the trials of a model that cannot learn share most answers, so they cost little
_SHORT_SIZES = {
    "calm": (4, 2, 1, 1),
    "control": (24, 12, 6, 4),
    "batch": (48, 32, 16, 12),
    "adapting": (2000, 1000, 300, 200),
    "scoring": (400, 200, 60, 40),
    "attacked": (100, 50, 20, 6),
    "points": (8, 5, 3, 2),
    "seeds": (3, 2, 1, 1),
    "attack_seeds": (2, 1, 1, 1),
    "fault_seeds": (6, 4, 2, 2),
    "queries": (62, 38, 26, 14),
    "steps": (5, 5, 3, 2),
    "intervals": (12, 10, 8, 5),
    "flips": (1068, 385, 171, 43),  # margins of 3%, 5%, 7.5% and 15%
    "max_image_count": (10_000, 3000, 2000, 1000),
    "corruption_image_count": (400, 120, 60, 30),
    "guard_flip_count": (1000, 1000, 400, 400),
}


def get_short_sizes(flops: float, can_learn: bool = True) -> Sizes:
    """Return the default sizes for a model that costs `flops` per image."""
    tier = bisect_left(TIER_MAX_FLOPS, flops)
    sizes = Sizes(**{name: values[tier] for name, values in _SHORT_SIZES.items()})
    return sizes if can_learn else replace(sizes, seeds=STATIC_TRIAL_COUNT)


def format_epsilon(epsilon: float) -> str:
    return f"{255 * epsilon:.4g}/255"

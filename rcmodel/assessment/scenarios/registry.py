"""The scenarios. A new one is a disturbance, and an entry in `SCENARIOS`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rcmodel.assessment.scenarios.corruptions import select_by_name
from rcmodel.assessment.scenarios.disturbances import (
    BLUR,
    HAZE,
    NOISE,
    Attack,
    BitFaults,
    Disturbance,
    ImageShift,
    LabelExchange,
    add_new_classes,
)
from rcmodel.assessment.scenarios.stream_simulator import ImageTransform
from rcmodel.assessment.sizes import TIER_MAX_FLOPS, Sizes
from rcmodel.errors import InputError

FAULT_RATES = 0.1, 0.3, 0.5, 0.6
ATTACK_LEVELS = 1, 3, 5, 10  # epsilon, in steps of 1/255
MOSTLY_LABELED = 0.9  # the paper's labeled fraction for new classes and drift


@dataclass(frozen=True)
class Scenario:
    title: str  # "ε" stands for `Sizes.epsilon`
    disturbances: tuple[Disturbance, ...]  # applied together
    labeled_fraction: float = 0.2  # of the stream
    period_count: int = 1  # repetitions of undisturbed stream, disturbance and recovery

    @property
    def has_attack(self) -> bool:
        return any(isinstance(disturbance, Attack) for disturbance in self.disturbances)

    @property
    def has_faults(self) -> bool:
        return any(isinstance(disturbance, BitFaults) for disturbance in self.disturbances)

    @property
    def has_only_faults(self) -> bool:
        return self.has_faults and len(self.disturbances) == 1

    @property
    def has_new_classes(self) -> bool:
        return add_new_classes in self.disturbances

    def get_trial_count(self, sizes: Sizes) -> int:
        return sizes.fault_seeds if self.has_only_faults else sizes.attack_seeds if self.has_attack else sizes.seeds


ScenarioLike = str | Scenario | ImageTransform

SCENARIOS = {
    **{f"faults-{rate}": Scenario(f"Bit faults at rate {rate}", (BitFaults(rate),)) for rate in FAULT_RATES},
    **{f"cma-es-{n}": Scenario(f"CMA-ES attack at {n}/255", (Attack("cma-es", n / 255),)) for n in ATTACK_LEVELS},
    "cma-es": Scenario("CMA-ES attack at ε", (Attack("cma-es"),)),
    "fgsm": Scenario("FGSM attack at ε", (Attack("fgsm"),)),
    "pgd": Scenario("PGD attack at ε", (Attack("pgd"),)),
    "new-classes": Scenario("New classes", (add_new_classes,), MOSTLY_LABELED),
    "exchange": Scenario("Exchanged labels", (LabelExchange(),), MOSTLY_LABELED),
    "blur": Scenario("Blurred images", (BLUR,)),
    "noise": Scenario("Noisy images", (NOISE,)),
    "haze": Scenario("Hazy images", (HAZE,)),
    "several": Scenario("Faults, drift and haze at once", (BitFaults(0.3), LabelExchange(), HAZE), MOSTLY_LABELED),
    "repeated": Scenario("Blur, three times over", (BLUR,), period_count=3),
}
FULL_SCENARIOS = tuple(name for name in SCENARIOS if name != "cma-es")
SHORT_SCENARIOS = "faults-0.5", "cma-es", "fgsm", "pgd", "new-classes", "exchange", "blur", "several", "repeated"
SLOW_MODEL_SCENARIOS = "faults-0.5", "pgd", "exchange", "blur"


def get_default_scenarios(is_full: bool, flops: float) -> tuple[str, ...]:
    if is_full:
        return FULL_SCENARIOS
    return SLOW_MODEL_SCENARIOS if flops > TIER_MAX_FLOPS[-1] else SHORT_SCENARIOS


def select_scenarios(requested: Sequence[ScenarioLike]) -> dict[str, Scenario]:
    """Return the scenarios by name. A callable becomes a scenario that passes every image through it."""
    selected: dict[str, Any] = select_by_name("scenario", requested, dict[str, Any](SCENARIOS))
    for name, item in selected.items():
        if isinstance(item, Scenario):
            continue
        if not callable(item):
            raise InputError(f"a scenario must be a name, a Scenario or a function of images, got {item!r}")
        selected[name] = Scenario(name, (ImageShift(item, f"The images passed through {name}."),))
    return selected

"""The attacks by name. Each is called as `attack(module, images, labels, epsilon, **options)`."""

from collections.abc import Callable

from rcmodel.attacks.cma_attack import cma_es
from rcmodel.attacks.gradient import fgsm, pgd
from rcmodel.attacks.result import AttackResult

ATTACKS: dict[str, Callable[..., AttackResult]] = {"fgsm": fgsm, "pgd": pgd, "cma-es": cma_es}

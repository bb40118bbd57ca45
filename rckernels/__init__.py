"""Fused prototype losses, int8 transformer layers, bit flips and parity, and reliability likelihoods.

Names load on first use, with the standard library alone: the head and the bit flips then need only torch and numpy,
and the likelihoods only Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rckernels.bits import *  # noqa: F403
    from rckernels.head import *  # noqa: F403

_OPS = (
    "squared_distance",
    "nearest_prototype",
    "membership",
    "soft_confusion",
    "shannon_criterion",
    "information_loss",
    "prototype_loss",
)
_SUBMODULES = {
    **dict.fromkeys(_OPS, "head"),
    **{op.title().replace("_", ""): "head" for op in _OPS},
    "LossWeights": "head",
    "PrototypeHead": "head",
    "flip_bits_": "bits",
    "flip_random_bits_": "bits",
}
__all__ = list(_SUBMODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("bits", "head", "int8", "srgm"):
            return import_module(f"{__name__}.{name}")
        if name not in _SUBMODULES:
            raise AttributeError(f"module 'rckernels' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_SUBMODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__

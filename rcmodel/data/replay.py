"""The images that a model retains for later adaptation, stored in a file next to the model file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rcmodel.io.files import PathLike
from rcmodel.io.tensor_file import compute_checksum, read_tensors, write_tensors


class LabeledImages(NamedTuple):
    pixels: Tensor  # uint8 [count, 3, H, W]
    labels: Tensor  # int64 indices into the model's classes


@dataclass(frozen=True)
class Replay:
    """`memory` holds training images. `diagnostic` holds held-out images, for validation and calibration."""

    memory: LabeledImages
    diagnostic: LabeledImages

    def __deepcopy__(self, memo: Any) -> "Replay":
        return self  # immutable, so copies of a model share it

    @property
    def fingerprint(self) -> str:
        """The checksum that a model file records, so that it is never paired with another model's images."""
        return compute_checksum(self._collect_tensors())

    def save(self, path: PathLike) -> None:
        write_tensors(path, "replay", self._collect_tensors(), {})

    @classmethod
    def load(cls, path: PathLike) -> "Replay":
        tensors, _ = read_tensors(path, "replay")
        return cls(
            LabeledImages(tensors["memory.pixels"], tensors["memory.labels"]),
            LabeledImages(tensors["diagnostic.pixels"], tensors["diagnostic.labels"]),
        )

    @staticmethod
    def get_path_for_model(model_path: PathLike) -> Path:
        path = Path(model_path)
        return path.with_name(f"{path.stem}.replay{path.suffix}")

    def _collect_tensors(self) -> dict[str, Tensor]:
        return {
            "memory.pixels": self.memory.pixels,
            "memory.labels": self.memory.labels,
            "diagnostic.pixels": self.diagnostic.pixels,
            "diagnostic.labels": self.diagnostic.labels,
        }

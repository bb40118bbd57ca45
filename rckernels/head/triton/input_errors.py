"""Report an invalid label or radius without a stall: a kernel writes it to pinned memory, and a later call raises."""

import functools

import torch
from torch import Tensor

from rckernels.head.backend import create_label_error, create_radius_error


class ErrorBuffer:
    """A label, the class count, `ignore_index`, and 1 + the index of a radius. Label 0 is valid, so 0 is no error."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.tensor: Tensor = torch.zeros(4, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self._words = self.tensor.numpy().data

    def raise_pending_error(self) -> None:
        words = self._words
        if words[0] or words[3]:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # let every writer finish, so that the error is reported once
            error = create_label_error(*words[:3]) if words[0] else create_radius_error(words[3] - 1)
            words[0] = words[3] = 0
            if self.device.type == "cuda":
                error.add_note(f"It was passed to an earlier call on {self.device}, whose result is NaN.")
            raise error


get_error_buffer = functools.cache(ErrorBuffer)

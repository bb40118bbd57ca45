"""Multi-head self-attention in int16."""

import torch
from _rckernels import int8 as kernels
from torch import Tensor

from rckernels.int8.checks import CheckedLayer, prepare_operand

MAX_TOKEN_COUNT = 1 << 16  # rounding more weights than this could overflow their int32 sums
MAX_HEAD_SIZE = 1024  # likewise for the scores


class Int16Attention(CheckedLayer):
    """Maps concatenated queries, keys and values [B, T, 3 D] to softmax(Q K^T / sqrt(D / head_count)) V, [B, T, D].

    A fault's rows are (image, head, query). Its columns are the T scores, and then the head's D / head_count outputs.
    """

    def __init__(self, head_count: int) -> None:
        super().__init__()
        if head_count < 1:
            raise ValueError(f"head_count must be positive, got {head_count}")
        self.head_count = head_count

    def forward(self, qkv: Tensor) -> Tensor:
        if qkv.ndim != 3 or qkv.shape[2] % (3 * self.head_count) or not qkv.shape[2]:
            raise ValueError(f"qkv must be [B, T, 3 x {self.head_count} x head size], got {list(qkv.shape)}")
        qkv = prepare_operand("qkv", qkv)
        batch_size, token_count, head_size = *qkv.shape[:2], qkv.shape[2] // (3 * self.head_count)
        if token_count > MAX_TOKEN_COUNT or head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"the limits are {MAX_TOKEN_COUNT} tokens and a head size of {MAX_HEAD_SIZE}, "
                f"got {token_count} and {head_size}"
            )
        output = qkv.new_empty(batch_size, token_count, self.head_count * head_size)
        sizes = batch_size, token_count, self.head_count, head_size
        self._verify_result(
            kernels.apply_attention(
                qkv.data_ptr(), output.data_ptr(), *sizes, torch.get_num_threads(), self._take_fault()
            )
        )
        return output

    def extra_repr(self) -> str:
        return f"head_count={self.head_count}"

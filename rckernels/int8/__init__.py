"""Transformer layers in integer arithmetic on the CPU, for inference. Each product is verified by an exact checksum."""

from rckernels.int8.attention import Int16Attention
from rckernels.int8.checks import AccumulatorFault, CheckedLayer, ChecksumError
from rckernels.int8.linear import Int8Linear
from rckernels.int8.support import is_accelerated

__all__ = ["AccumulatorFault", "CheckedLayer", "ChecksumError", "Int8Linear", "Int16Attention", "is_accelerated"]

"""The array functions for tensors on a GPU. Each takes its namesake's arguments, and the backend as `kernels`.

They allocate on the tensors' device and never read a value on the host, unless docs/gpu.md says that they do.
"""

from fewbits._ops.device.elementwise import cast, compare, plain_gradients, plain_loss, searchsorted
from fewbits._ops.device.quantizing import (
    dequantize,
    dequantize_interleaved,
    fake_quantize,
    measure,
    quantize,
    quantize_interleaved,
)
from fewbits._ops.device.tensors import through_cpu

__all__ = [
    "cast",
    "compare",
    "dequantize",
    "dequantize_interleaved",
    "fake_quantize",
    "measure",
    "plain_gradients",
    "plain_loss",
    "quantize",
    "quantize_interleaved",
    "searchsorted",
    "through_cpu",
]

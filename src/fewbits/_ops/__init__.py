"""The array functions: each validates its arguments, allocates its result, and calls a `Backend`."""

from fewbits._kernels.cpu import set_num_threads
from fewbits._ops.cast import cast
from fewbits._ops.losses import huber_loss, smooth_l1_loss
from fewbits._ops.quantize import dequantize, fake_quantize, quantize
from fewbits._ops.quantized import Quantized
from fewbits._ops.searchsorted import bucketize, searchsorted
from fewbits._ops.statistics import compare, measure

__all__ = [
    "Quantized",
    "bucketize",
    "cast",
    "compare",
    "dequantize",
    "fake_quantize",
    "huber_loss",
    "measure",
    "quantize",
    "searchsorted",
    "set_num_threads",
    "smooth_l1_loss",
]

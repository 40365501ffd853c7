"""Views of tensors as they are once quantized."""

from collections.abc import Callable

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.tensor import Encoding, Tensor
from fewbits._ops import Quantized, dequantize
from fewbits._ops.slabs import quantize_slab


def quantized(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    """The matrix, rounded a slab at a time as it is read. One that calibration has quantized stays as it is."""
    if encoding is None or tensor.encoding is not None:
        return tensor

    def read_codes(start: int, stop: int) -> Quantized:
        rows = tensor.rows(start, stop)
        if encoding.exponent:
            rows = Array(np.ldexp(rows.widened(), -encoding.exponent), "float64")
        return quantize_slab(rows, start, encoding.scheme, encoding.tensor_scale, encoding.seed, encoding.device)

    view = tensor_of_codes(tensor.name, tensor.shape, encoding, read_codes)
    return view if tensor.can_be_cut else view._replace(read_rows=None)


def tensor_of_codes(
    name: str, shape: tuple[int, ...], encoding: Encoding, read_codes: Callable[[int, int], Quantized]
) -> Tensor:
    def decode(start: int, stop: int) -> Array:
        values = dequantize(read_codes(start, stop), dtype="float32")
        return Array(np.ldexp(values, encoding.exponent) if encoding.exponent else values, "float32")

    return Tensor(
        name, shape, "float32", lambda: decode(0, shape[0]), read_rows=decode, encoding=encoding, read_codes=read_codes
    )

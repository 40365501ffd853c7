"""What the decoders share: the stored tensors of one quantized weight, and ways to read them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._ops import Quantized, dequantize

#: A weight's stored tensors, under the names that a linear layer gives them: weight, weight_scale and so on.
Parts = Mapping[str, Tensor]
#: The dtypes in which power-of-two scales are stored.
E8M0_DTYPES = ("uint8", "float8_e8m0fnu")


def decoded_tensor(name: str, shape: tuple[int, ...], decode: Callable[[int, int], Any]) -> Tensor:
    """Wrap a function that decodes a range of rows to float32. It is called only when rows are asked for."""
    return tensor_by_rows(name, shape, "float32", lambda start, stop: Array(decode(start, stop), "float32"))


def decoded_from_codes(name: str, shape: tuple[int, ...], read_codes: Callable[[int, int], Quantized]) -> Tensor:
    """Wrap a function that reads rows in one of our formats. An export can then check its codes without decoding."""
    tensor = decoded_tensor(name, shape, lambda start, stop: dequantize(read_codes(start, stop)))
    return tensor._replace(read_codes=read_codes)


def row_bytes(tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
    return tensor.rows(start, stop).data.view(np.uint8)


def positive_number(tensor: Tensor) -> float:
    """Read a tensor scale, and refuse anything but one positive, finite number."""
    array = tensor.read()
    # Two values are enough to tell that there are too many.
    numbers = array._replace(data=array.data.ravel()[:2]).widened()
    if numbers.size != 1 or not 0 < numbers[0] < math.inf:
        raise ValueError(f"{tensor.name} is not one positive number")
    return float(numbers[0])


def mismatch_error(codes: Tensor, scales: Tensor) -> ValueError:
    return ValueError(f"codes of shape {codes.shape} do not go with {scales.dtype} scales of shape {scales.shape}")

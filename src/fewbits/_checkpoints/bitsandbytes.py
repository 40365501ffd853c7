"""Decoding the weights of bitsandbytes: NF4 and FP4, with plain or nested scales, and LLM.int8()."""

import json
import math
from collections.abc import Mapping

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

#: A weight's stored tensors, by what follows its module's name.
Parts = Mapping[str, Tensor]
_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
PARTS = ("weight", "weight.absmax", "weight.quant_map", *_NESTED, *_STATES, "SCB", "weight_format")


def decoded_weight(name: str, parts: Parts) -> Tensor | None:
    """None for another layout."""
    if "weight" not in parts:
        return None
    if state := next((parts[part] for part in _STATES if part in parts), None):
        try:
            return _four_bits(name, parts, state)
        except KeyError as error:
            raise ValueError(f"it lacks {error.args[0]}") from None
    codes, peaks, order = parts["weight"], parts.get("SCB"), parts.get("weight_format")
    if peaks is None or codes.dtype != "int8" or len(codes.shape) != 2 or peaks.shape != codes.shape[:1]:
        return None
    if order is not None and order.read().data.any():  # Old releases could save a GPU's own tiling.
        return None

    def read_rows(start: int, stop: int) -> Array:
        scales = peaks.rows(start, stop).converted(np.float32)[:, None] / np.float32(127)
        return Array(codes.rows(start, stop).data * scales, "float32")

    return tensor_by_rows(name, codes.shape, "float32", read_rows)


def _four_bits(name: str, parts: Parts, state: Tensor) -> Tensor:
    """Blocks run over the flattened weight. For FSDP, the bytes may be stored under a float dtype."""
    settings = json.loads(state.read().data.tobytes())
    shape, block, is_nested = tuple(settings["shape"]), settings["blocksize"], "nested_blocksize" in settings
    outer = settings.get("nested_blocksize", 1)
    if not shape or not all(type(number) is int and number > 0 for number in (*shape, block, outer)):
        raise ValueError("its quant_state has no valid shape and block size")
    count, row = math.prod(shape), math.prod(shape[1:])
    blocks, offset = -(-count // block), np.float32(settings["nested_offset"] if is_nested else 0)
    lengths = {"weight.absmax": blocks, "weight.quant_map": 16}
    lengths |= dict(zip(_NESTED, (-(-blocks // outer), 256), strict=True)) if is_nested else {}
    if (
        parts["weight"].nbytes != -(-count // 2)
        or any(parts[part].shape != (length,) for part, length in lengths.items())
        or is_nested != (parts["weight.absmax"].dtype == "uint8")
    ):
        raise ValueError(f"its codes and scales do not go with the shape {shape} and blocks of {block}")

    def read_rows(start: int, stop: int) -> Array:
        first, last = start * row, stop * row
        packed = parts["weight"].read().data.reshape(-1).view(np.uint8)[first // 2 : -(-last // 2)]
        codes = np.stack([packed >> 4, packed & 15], axis=-1).ravel()[first % 2 :][: last - first]
        own = np.arange(first // block, -(-last // block))
        scales = parts["weight.absmax"].read().data[own]
        if is_nested:
            peaks, levels = (parts[part].read().converted(np.float32) for part in _NESTED)
            scales = levels[scales] * peaks[own // outer] + offset
        values = parts["weight.quant_map"].read().converted(np.float32)[codes]
        values *= scales.repeat(block)[first % block :][: last - first]
        return Array(values.reshape(stop - start, *shape[1:]), "float32")

    return tensor_by_rows(name, shape, "float32", read_rows)

"""Decoding the weights of bitsandbytes: NF4 and FP4, with plain or nested scales, and LLM.int8()."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._files import parse_json_object

#: A weight's stored tensors, by what follows its module's name.
Parts = Mapping[str, Tensor]
_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
PARTS = ("weight", "weight.absmax", "weight.quant_map", *_NESTED, *_STATES, "SCB", "weight_format")
#: bitsandbytes writes a state of under 200 bytes, and blocks of at most 4,096.
_LARGEST_STATE, _LARGEST_BLOCK, _MOST_DIMENSIONS = 4096, 1 << 16, 8


class _State(NamedTuple):
    shape: tuple[int, ...]
    block: int
    #: How many scales share a scale of their own, or None if they are not quantized.
    nested_block: int | None
    nested_offset: float


def decoded_weight(name: str, parts: Parts) -> Tensor | None:
    """None for another layout."""
    if "weight" not in parts:
        return None
    if state := next((parts[part] for part in _STATES if part in parts), None):
        try:
            return _four_bits(name, parts, _read_state(state))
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


def _read_state(stored: Tensor) -> _State:
    if stored.nbytes > _LARGEST_STATE:
        raise ValueError(f"its quant_state has {stored.nbytes:,} bytes, and the limit is {_LARGEST_STATE:,}")
    settings = parse_json_object(stored.read().data.tobytes(), "its quant_state")
    shape = settings["shape"]
    is_list = isinstance(shape, list) and 0 < len(shape) <= _MOST_DIMENSIONS
    if not is_list or not all(type(length) is int and length > 0 for length in shape):
        raise ValueError("its quant_state has no valid shape")
    block = _checked_block(settings["blocksize"])
    if "nested_blocksize" not in settings:
        return _State(tuple(shape), block, None, 0.0)
    offset = settings["nested_offset"]
    if not isinstance(offset, int | float) or not abs(offset) <= float(np.finfo(np.float32).max):
        raise ValueError("its quant_state has no valid nested_offset")
    return _State(tuple(shape), block, _checked_block(settings["nested_blocksize"]), offset)


def _checked_block(block: object) -> int:
    if type(block) is not int or not 0 < block <= _LARGEST_BLOCK:
        raise ValueError(f"its quant_state has the block size {block!r:.20}, not one from 1 to {_LARGEST_BLOCK:,}")
    return block


def _four_bits(name: str, parts: Parts, state: _State) -> Tensor:
    """Blocks run over the flattened weight. For FSDP, the bytes may be stored under a float dtype."""
    shape, block = state.shape, state.block
    is_nested = state.nested_block is not None
    outer = state.nested_block or 1
    count, row = math.prod(shape), math.prod(shape[1:])
    blocks = -(-count // block)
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
            scales = levels[scales] * peaks[own // outer] + np.float32(state.nested_offset)
        values = parts["weight.quant_map"].read().converted(np.float32)[codes]
        values *= scales.repeat(block)[first % block :][: last - first]
        return Array(values.reshape(stop - start, *shape[1:]), "float32")

    return tensor_by_rows(name, shape, "float32", read_rows)

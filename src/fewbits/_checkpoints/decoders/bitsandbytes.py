"""Decode the weights of bitsandbytes: NF4 and FP4, with plain or nested scales, and LLM.int8()."""

import math
from typing import NamedTuple

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.decoders.parts import Parts
from fewbits._checkpoints.division import ceil_div
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._files import parse_json_object

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
PARTS = ("weight", "weight.absmax", "weight.quant_map", *_NESTED, *_STATES, "SCB", "weight_format")
#: bitsandbytes writes a state of under 200 bytes, and blocks of at most 4,096.
_LARGEST_STATE = 4096
_LARGEST_BLOCK = 1 << 16
_MOST_DIMENSIONS = 8


class _State(NamedTuple):
    shape: tuple[int, ...]
    block: int
    #: How many scales share a scale of their own, or None if they are not quantized.
    nested_block: int | None
    nested_offset: float


def decoded_weight(name: str, parts: Parts) -> Tensor | None:
    """Return the weight, or None if it is in another layout."""
    if "weight" not in parts:
        return None
    for state in _STATES:
        if state in parts:
            try:
                return _four_bits(name, parts, _read_state(parts[state]))
            except KeyError as error:
                raise ValueError(f"it lacks {error.args[0]}") from None
    return _int8(name, parts)


def _int8(name: str, parts: Parts) -> Tensor | None:
    """Decode LLM.int8(), which stores the largest magnitude of each row."""
    codes = parts["weight"]
    absmax = parts.get("SCB")
    if absmax is None or codes.dtype != "int8" or len(codes.shape) != 2 or absmax.shape != codes.shape[:1]:
        return None
    tiling = parts.get("weight_format")
    if tiling is not None and tiling.read().data.any():  # Old releases could save a GPU's own tiling.
        return None

    def read_rows(start: int, stop: int) -> Array:
        scales = absmax.rows(start, stop).converted(np.float32)[:, None] / np.float32(127)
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
    """Decode NF4 or FP4. Blocks run over the flattened weight, and a byte's high four bits come first."""
    _check_lengths(parts, state)
    row_length = math.prod(state.shape[1:])

    def read_rows(start: int, stop: int) -> Array:
        first = start * row_length
        end = stop * row_length
        # For FSDP, the bytes may be stored under a float dtype.
        all_bytes = parts["weight"].read().data.reshape(-1).view(np.uint8)
        packed = all_bytes[first // 2 : ceil_div(end, 2)]
        codes = np.stack([packed >> 4, packed & 15], axis=-1).ravel()
        codes = codes[first % 2 :][: end - first]

        blocks = np.arange(first // state.block, ceil_div(end, state.block))
        scales = parts["weight.absmax"].read().data[blocks]
        if state.nested_block is not None:
            nested_absmax = parts["weight.nested_absmax"].read().converted(np.float32)
            levels = parts["weight.nested_quant_map"].read().converted(np.float32)
            scales = levels[scales] * nested_absmax[blocks // state.nested_block] + np.float32(state.nested_offset)

        values = parts["weight.quant_map"].read().converted(np.float32)[codes]
        values *= scales.repeat(state.block)[first % state.block :][: end - first]
        return Array(values.reshape(stop - start, *state.shape[1:]), "float32")

    return tensor_by_rows(name, state.shape, "float32", read_rows)


def _check_lengths(parts: Parts, state: _State) -> None:
    count = math.prod(state.shape)
    blocks = ceil_div(count, state.block)
    lengths = {"weight.absmax": blocks, "weight.quant_map": 16}
    if state.nested_block is not None:
        lengths["weight.nested_absmax"] = ceil_div(blocks, state.nested_block)
        lengths["weight.nested_quant_map"] = 256
    is_nested = state.nested_block is not None
    if (
        parts["weight"].nbytes != ceil_div(count, 2)
        or any(parts[part].shape != (length,) for part, length in lengths.items())
        or is_nested != (parts["weight.absmax"].dtype == "uint8")
    ):
        raise ValueError(f"its codes and scales do not go with the shape {state.shape} and blocks of {state.block}")

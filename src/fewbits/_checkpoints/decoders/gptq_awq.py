"""Decode the weights of GPTQ and AWQ checkpoints. Both store [in, out], with a scale and a zero for each group."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.decoders.bit_fields import unpacked
from fewbits._checkpoints.decoders.parts import Parts
from fewbits._checkpoints.division import ceil_div
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

_NEEDED_PARTS = ("qweight", "qzeros", "scales")
PARTS = (*_NEEDED_PARTS, "g_idx")
#: AutoRound's `quant_method`, and that of its first releases.
AUTO_ROUND = ("auto-round", "intel/auto-round")
#: AutoRound's layouts, by what follows "auto_round:" in its `packing_format`. Its own packer, unlike AutoGPTQ's,
#: stores zeros as they are.
_AUTO_ROUND_LAYOUTS = {
    **dict.fromkeys(("auto", "gptq", "auto_gptq"), "gptq"),
    **dict.fromkeys(("awq", "auto_awq"), "awq gemm"),
    **dict.fromkeys(("auto_round", "gptqmodel", "exllamav2", "tritonv2"), "gptq_v2"),
}
#: Which of a word's nibbles holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def layout_in(options: Mapping[str, Any]) -> str | None:
    """Name the layout that a quantization_config states, such as "gptq_v2" or "awq gemv". The tensors cannot tell."""
    method = options.get("quant_method")
    if method in AUTO_ROUND:
        return _auto_round_layout(options)
    if method == "gptq":
        if options.get("is_marlin_format"):
            return "marlin"
        stated = options.get("checkpoint_format") or options.get("format") or "gptq"
        return str(stated).lower()
    if method == "awq":
        stated = options.get("version") or options.get("format") or "gemm"
        return f"awq {stated}".lower()
    return None


def _auto_round_layout(options: Mapping[str, Any]) -> str:
    packing = str(options.get("packing_format") or options.get("backend") or "auto")
    packer = packing.removeprefix("auto_round:").partition(":")[0]
    return _AUTO_ROUND_LAYOUTS.get(packer, packing)


def decoded_weight(name: str, parts: Parts, options: Mapping[str, Any]) -> Tensor | None:
    """Return the weight as [out, in], or None if it is in another layout."""
    layout = layout_in(options)
    if layout not in ("gptq", "gptq_v2", "awq gemm") or not all(part in parts for part in _NEEDED_PARTS):
        return None
    codes = parts["qweight"]
    zeros = parts["qzeros"]
    scales = parts["scales"]
    if codes.dtype != "int32" or zeros.dtype != "int32":
        return None
    mismatch = ValueError(f"qweight {codes.shape}, qzeros {zeros.shape} and scales {scales.shape} do not go together")
    if any(len(part.shape) != 2 or 0 in part.shape for part in (codes, zeros, scales)):
        raise mismatch

    groups, outputs = scales.shape
    # The shapes give the width of the codes, which may differ by layer.
    bits = 32 * zeros.shape[1] // outputs
    if bits in (5, 6, 7):  # GPTQModel packs these in planes of bits.
        return None
    if zeros.shape[0] != groups or 32 * zeros.shape[1] != outputs * bits:
        raise mismatch
    is_awq = layout == "awq gemm"
    if is_awq:  # AWQ packs its codes along the outputs, and GPTQ along the inputs.
        if bits != 4 or codes.shape[1] != zeros.shape[1]:
            raise mismatch
        inputs = codes.shape[0]
    else:
        if bits not in (2, 3, 4, 8) or codes.shape[1] != outputs:
            raise mismatch
        inputs = 32 * codes.shape[0] // bits
    order = parts.get("g_idx")
    group_size = _checked_group_size(order, inputs, groups, options)

    def read_rows(start: int, stop: int) -> Array:
        if is_awq:
            row_codes = _awq_rows(codes.read().data, start, stop)
            row_zeros = _awq_rows(zeros.read().data, start, stop)
        else:
            row_codes = unpacked(codes.read().data[:, start:stop].T, bits, inputs)
            all_zeros = _gptq_zeros(zeros.read().data, bits, outputs, is_first_version=layout == "gptq")
            row_zeros = all_zeros.T[start:stop]
        group_of_column = np.arange(inputs) // group_size if order is None else order.read().data
        stored = scales.read()
        row_scales = stored._replace(data=stored.data[:, start:stop].T).converted(np.float32)
        steps = row_codes.astype(np.float32) - row_zeros.take(group_of_column, 1)
        return Array(steps * row_scales.take(group_of_column, 1), "float32")

    return tensor_by_rows(name, (outputs, inputs), "float32", read_rows)


def check_column_order(order: Tensor, inputs: int, groups: int) -> None:
    group = order.read().data
    if group.shape != (inputs,) or group.dtype.kind != "i" or not 0 <= group.min() <= group.max() < groups:
        raise ValueError(f"g_idx does not put each of {inputs} columns in one of {groups} groups")


def _checked_group_size(order: Tensor | None, inputs: int, groups: int, options: Mapping[str, Any]) -> int:
    """With an `order`, as from `desc_act`, a group's columns are not neighbours, and its size is not needed."""
    if order is not None:
        check_column_order(order, inputs, groups)
        return inputs
    if options.get("desc_act") and groups > 1:
        raise ValueError("the config says desc_act, but there is no g_idx")
    for size in chain(_stated_group_sizes(options), [inputs // groups]):
        if type(size) is int and size > 0 and ceil_div(inputs, size) == groups:
            return min(size, inputs)
    raise ValueError(f"the group size that gives {groups} groups to {inputs} columns is not stated")


def _stated_group_sizes(options: Mapping[str, Any]) -> Iterator[object]:
    """Yield the model's group size, then those that AutoRound and GPTQModel state for some layers."""
    yield options.get("group_size")
    for overrides in (options.get("extra_config"), options.get("dynamic")):
        if isinstance(overrides, dict):
            yield from (own.get("group_size") for own in overrides.values() if isinstance(own, dict))


def _gptq_zeros(words: NDArray[Any], bits: int, outputs: int, *, is_first_version: bool) -> NDArray[np.uint8]:
    """The first version has one subtracted from every field of a word at once, so a zero of 0 borrows from the next."""
    if not is_first_version:
        return unpacked(words, bits, outputs)
    if 32 % bits:  # Where fields straddle words, each wraps around alone.
        return (unpacked(words, bits, outputs) + 1) % (1 << bits)
    ones = np.packbits(np.arange(32 * words.shape[1]) % bits == 0, bitorder="little").view("<u4")
    return unpacked(words.view("<u4") + ones, bits, outputs)


def _awq_rows(words: NDArray[Any], start: int, stop: int) -> NDArray[np.uint8]:
    """Unpack the outputs from `start` to `stop`, and return them as rows. A word holds eight outputs."""
    needed = words[:, start // 8 : ceil_div(stop, 8)]
    nibbles = unpacked(needed, 4, 8 * needed.shape[1]).reshape(*needed.shape, 8)
    columns = nibbles[..., _AWQ_NIBBLES].reshape(len(needed), -1)
    return np.ascontiguousarray(columns[:, start % 8 :][:, : stop - start].T)

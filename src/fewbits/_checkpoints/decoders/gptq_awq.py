"""Decoding the weights of GPTQ and AWQ checkpoints. Both store [in, out], with a scale and a zero for each group."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.decoders.bit_fields import unpacked
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

PARTS = ("qweight", "qzeros", "scales", "g_idx")
#: AutoRound's `quant_method`, and that of its first releases.
AUTO_ROUND = ("auto-round", "intel/auto-round")
#: By what follows "auto_round:" in its `packing_format`. Its own packer, unlike AutoGPTQ's, stores zeros as they are.
_AUTO_ROUND_LAYOUTS = {
    **dict.fromkeys(("auto", "gptq", "auto_gptq"), "gptq"),
    **dict.fromkeys(("awq", "auto_awq"), "awq gemm"),
    **dict.fromkeys(("auto_round", "gptqmodel", "exllamav2", "tritonv2"), "gptq_v2"),
}
#: Which of a word's nibbles holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def layout_in(options: Mapping[str, Any]) -> str | None:
    """Such as "gptq_v2" or "awq gemv". The tensors alone cannot tell these apart."""
    if options.get("quant_method") in AUTO_ROUND:
        return _auto_round_layout(options)
    if options.get("quant_method") == "gptq":
        stated = options.get("checkpoint_format") or options.get("format") or "gptq"
        return "marlin" if options.get("is_marlin_format") else str(stated).lower()
    if options.get("quant_method") == "awq":
        return f"awq {options.get('version') or options.get('format') or 'gemm'}".lower()
    return None


def _auto_round_layout(options: Mapping[str, Any]) -> str:
    packing = str(options.get("packing_format") or options.get("backend") or "auto")
    return _AUTO_ROUND_LAYOUTS.get(packing.removeprefix("auto_round:").partition(":")[0], packing)


def decoded_weight(name: str, parts: Mapping[str, Tensor], options: Mapping[str, Any]) -> Tensor | None:
    """[out, in], or None for another layout. The shapes give the width of the codes, which may differ by layer."""
    layout = layout_in(options)
    if layout not in ("gptq", "gptq_v2", "awq gemm") or not parts.keys() >= set(PARTS[:3]):
        return None
    codes, zeros, scales = (parts[part] for part in PARTS[:3])
    if codes.dtype != "int32" or zeros.dtype != "int32":
        return None
    mismatch = ValueError(f"qweight {codes.shape}, qzeros {zeros.shape} and scales {scales.shape} do not go together")
    if any(len(part.shape) != 2 or 0 in part.shape for part in (codes, zeros, scales)):
        raise mismatch
    (groups, outputs), is_awq = scales.shape, layout == "awq gemm"
    bits = 32 * zeros.shape[1] // outputs
    if bits in (5, 6, 7):  # GPTQModel packs these in planes of bits.
        return None
    if bits not in ((4,) if is_awq else (2, 3, 4, 8)) or zeros.shape != (groups, outputs * bits / 32):
        raise mismatch
    if codes.shape[1] != (zeros.shape[1] if is_awq else outputs):
        raise mismatch
    inputs = codes.shape[0] if is_awq else 32 * codes.shape[0] // bits
    order = parts.get("g_idx")
    size = _checked_group_size(order, inputs, groups, options)

    def read_rows(start: int, stop: int) -> Array:
        if is_awq:
            values, offsets = (_awq_rows(part.read().data, start, stop) for part in (codes, zeros))
        else:
            values = unpacked(codes.read().data[:, start:stop].T, bits, inputs)
            offsets = _gptq_zeros(zeros.read().data, bits, outputs, is_first_version=layout == "gptq").T[start:stop]
        group = np.arange(inputs) // size if order is None else order.read().data
        stored = scales.read()
        factors = stored._replace(data=stored.data[:, start:stop].T).converted(np.float32)
        return Array((values.astype(np.float32) - offsets.take(group, 1)) * factors.take(group, 1), "float32")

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
        if type(size) is int and size > 0 and -(-inputs // size) == groups:
            return min(size, inputs)
    raise ValueError(f"the group size that gives {groups} groups to {inputs} columns is not stated")


def _stated_group_sizes(options: Mapping[str, Any]) -> Iterator[object]:
    """The model's, then those that AutoRound and GPTQModel state for some layers."""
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
    """Some of the outputs, as rows."""
    own = words[:, start // 8 : -(-stop // 8)]
    fields = unpacked(own, 4, 8 * own.shape[1]).reshape(*own.shape, 8)[..., _AWQ_NIBBLES].reshape(len(own), -1)
    return np.ascontiguousarray(fields[:, start % 8 :][:, : stop - start].T)

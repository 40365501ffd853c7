"""Checkpoints that are already quantized: each weight's codes and scales become one tensor of real values.

They are recognized by their tensors' names, dtypes and shapes. The configuration only says how wide packed integers and
blocks are, where the shapes do not.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, as_floats_or_widened
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._ops import Quantized, dequantize
from fewbits._words import counted

#: Codes, scales and their kin, in the layouts that we decode and in others (GPTQ, AWQ, bitsandbytes, torchao).
_PART = re.compile(
    r"(^|\.)(_?weight_(packed|qdata|shape|g_idx|\w*scale\w*|zero_point)|(input|output|[qkv]|kv|pre_quant)_(global_)?scale"
    r"|input_zero_point|qweight|qzeros|g_idx|SCB|weight\.(absmax|quant_\w+|nested_\w+).*)$"
)
_SCALES = ("weight_scale", "weight_scale_inv", "scale")
Parts = dict[str, Tensor]


def with_weights_decoded(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors}
    modules: dict[str, Parts] = {}
    for name, tensor in tensors.items():
        module, dot, part = name.rpartition(".")
        modules.setdefault(module + dot, {})[part] = tensor
    options, decoded = checkpoint.config.get("quantization_config"), 0
    for module, parts in modules.items():
        try:
            weights = _weights_in(module, parts, options if isinstance(options, dict) else {})
        except (ValueError, TypeError) as error:
            raise ValueError(f"{checkpoint.label}: cannot decode {module}weight: {error}") from None
        for weight, used in weights:
            for part in used:
                del tensors[module + part]
            tensors[weight.name] = weight
        decoded += len(weights)

    def is_part(name: str) -> bool:
        return bool(_PART.search(name)) or (name.endswith("scales") and f"{name[:-6]}qweight" in tensors)

    listed = [t._replace(dtype=f"packed {t.dtype}") if is_part(name) else t for name, t in tensors.items()]
    notes = [f"Decoded {counted(decoded, 'quantized tensor')} of {checkpoint.label}."] * bool(decoded)
    is_quantized = bool(decoded or options or checkpoint.is_quantized)
    if options and not decoded and checkpoint.gguf is None:
        notes.append(f"{checkpoint.label} is already quantized, in a layout that fewbits cannot decode.")
    return replace(checkpoint, tensors=listed, notes=checkpoint.notes + notes, is_quantized=is_quantized)


def _weights_in(module: str, parts: Parts, options: dict[str, Any]) -> list[tuple[Tensor, list[str]]]:
    """Each decoded weight, with the parts that it replaces."""
    stems = [
        part.removesuffix("_blocks") for part, t in parts.items() if part.endswith("_blocks") and t.dtype == "uint8"
    ]
    found = [
        (
            _gpt_oss(module + stem, parts[f"{stem}_blocks"], parts[f"{stem}_scales"]),
            [f"{stem}_blocks", f"{stem}_scales"],
        )
        for stem in stems
        if f"{stem}_scales" in parts
    ]
    codes, scales = (
        parts.get("weight_packed") or parts.get("weight"),
        next((parts[s] for s in _SCALES if s in parts), None),
    )
    if codes is None or scales is None or not codes.dtype.startswith(("uint8", "int8", "int32", "float8")):
        if codes is not None and "weight_packed" in parts and options.get("quant_method") == "compressed-tensors":
            raise ValueError("it has no weight_scale")
        return found
    if len(codes.shape) < 2:
        raise ValueError(f"its codes have the shape {codes.shape}")
    if codes.dtype == "uint8":
        shape, decode = _fp4(codes, scales, parts, options)
    else:
        shape, decode = _scaled(codes, scales, parts, options)
    used = [part for part in parts if part in ("weight", *_SCALES) or part.startswith("weight_")]
    return [
        *found,
        (tensor_by_rows(f"{module}weight", shape, "float32", lambda *rows: Array(decode(*rows), "float32")), used),
    ]


def _gpt_oss(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Stored as [experts, out, blocks, 16], and loaded as [experts, in, out]."""
    if len(codes.shape) != 4 or codes.shape != (*scales.shape, 16):
        raise ValueError(f"{codes.name} has the shape {codes.shape}, but its scales {scales.shape}")
    experts, outputs, blocks, _ = codes.shape

    def decode(start: int, stop: int) -> Array:
        parts = (
            codes.rows(start, stop).data.reshape(stop - start, outputs, 16 * blocks),
            _bytes(scales.rows(start, stop)),
        )
        values = dequantize(Quantized(*parts, shape=(stop - start, outputs, 32 * blocks), scheme="mxfp4"))
        return Array(values.swapaxes(1, 2), "float32")

    return tensor_by_rows(name, (experts, 32 * blocks, outputs), "float32", decode)


def _fp4(
    codes: Tensor, scales: Tensor, parts: Parts, options: dict[str, Any]
) -> tuple[tuple[int, ...], Callable[..., Any]]:
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scheme, block = ("nvfp4", 16) if scales.dtype == "float8_e4m3fn" else ("mxfp4", 32)
    if scales.dtype not in ("uint8", "float8_e8m0fnu", "float8_e4m3fn") or scales.shape != (
        *shape[:-1],
        shape[-1] / block,
    ):
        raise ValueError(f"codes of shape {codes.shape} do not go with {scales.dtype} scales of shape {scales.shape}")
    tensor_scale = None
    if scheme == "nvfp4":
        if "weight_global_scale" in parts:  # compressed-tensors stores a divisor, and ModelOpt a multiplier.
            tensor_scale = 1 / _positive_number(parts["weight_global_scale"])
        elif "weight_scale_2" in parts:
            tensor_scale = _positive_number(parts["weight_scale_2"])
        else:
            raise ValueError("it is NVFP4, but has no weight_global_scale or weight_scale_2")

    def decode(start: int, stop: int) -> Any:
        stored = codes.rows(start, stop).data, _bytes(scales.rows(start, stop))
        return dequantize(
            Quantized(*stored, shape=(stop - start, *shape[1:]), scheme=scheme, tensor_scale=tensor_scale)
        )

    return shape, decode


def _scaled(
    codes: Tensor, scales: Tensor, parts: Parts, options: dict[str, Any]
) -> tuple[tuple[int, ...], Callable[..., Any]]:
    """Integers or FP8, with a scale for the tensor, each row, each group, or each tile of a matrix."""
    shape, bits = codes.shape, 0
    if codes.dtype == "int32":
        if "weight_shape" not in parts:
            raise ValueError("it is packed into int32, but has no weight_shape")
        shape = tuple(int(length) for length in parts["weight_shape"].read().data.ravel()[:8])
        bits = 32 * codes.shape[-1] // max(shape[-1], 1) if shape[:-1] == codes.shape[:-1] else 0
        if bits not in (2, 4, 8):
            raise ValueError(f"{shape} values in {codes.shape} words are not of 2, 4 or 8 bits")
    grid = (*scales.shape, *[1] * len(shape))[: len(shape)]
    tile = _tile(shape, grid, options)
    zero_points, groups = parts.get("weight_zero_point"), parts.get("weight_g_idx")
    if math.prod(grid) != math.prod(scales.shape) or any(
        -(-n // t) != g for n, t, g in zip(shape, tile, grid, strict=True)
    ):
        raise ValueError(f"values of shape {shape} do not go with scales of shape {scales.shape}")

    def spread(table: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
        table = table.reshape(grid)[np.arange(start, stop) // tile[0]]
        for axis in (axis for axis in range(1, len(shape)) if grid[axis] > 1):
            owners = np.arange(shape[axis]) // tile[axis]
            if groups is not None and axis == len(shape) - 1 and (order := groups.read().data).min() >= 0:
                owners = order
            table = table.take(owners, axis, mode="clip")
        return table

    def decode(start: int, stop: int) -> Any:
        values = _numbers(codes.rows(start, stop), bits, shape[-1]).astype(np.float32)
        if zero_points is not None:
            offsets = zero_points.read()
            is_packed = bits and offsets.dtype == "int32"
            table = (
                _numbers(offsets._replace(data=offsets.data.T.copy()), bits, grid[0]).T
                if is_packed
                else _numbers(offsets)
            )
            values -= spread(table, start, stop).astype(np.float32)
        stored = scales.read()
        if stored.dtype in ("uint8", "float8_e8m0fnu"):
            return np.multiply(values, _POWERS[spread(_bytes(stored), start, stop)], out=values)
        factors = stored._replace(data=spread(stored.data, start, stop))
        return np.multiply(values, factors.converted(np.float32), out=values)

    return shape, decode


_POWERS = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)


def _tile(shape: tuple[int, ...], grid: tuple[int, ...], options: dict[str, Any]) -> list[int]:
    """The values along each axis that share a scale. A last tile may be short, so the shapes alone may not tell."""
    stated = [options.get("weight_block_size")]
    groups = options.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        weights = group.get("weights") if isinstance(group, dict) else None
        stated += [weights.get("block_structure"), [1, weights.get("group_size")]] if isinstance(weights, dict) else []
    even = [max(1, -(-length // max(count, 1))) for length, count in zip(shape, grid, strict=True)]
    is_even = all(length == count * size for length, count, size in zip(shape, grid, even, strict=True))
    for size in [*stated, *([] if is_even else [[128, 128]])]:
        if isinstance(size, list) and len(size) == 2 and all(type(n) is int and n > 0 for n in size):
            tile = [*even[:-2], *size]
            if tuple(-(-length // each) for length, each in zip(shape, tile, strict=True)) == grid:
                return tile
    if not is_even:
        raise ValueError(f"the block size that gives {grid} scales to {shape} values is not stated")
    return even


def _numbers(array: Array, bits: int = 0, length: int = 0) -> NDArray[Any]:
    """With `bits`, the first `length` integers in each row of words, which count up from the most negative."""
    if bits:
        packed = np.ascontiguousarray(array.data).view(np.uint8)
        fields = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-1)
        return fields.reshape(*packed.shape[:-1], -1)[..., :length].astype(np.int16) - (1 << bits - 1)
    if array.dtype.startswith("float8"):
        return as_floats_or_widened(array).data
    return array.widened() if array.dtype == "bfloat16" else array.data


def _bytes(array: Array) -> NDArray[np.uint8]:
    return array.data.view(np.uint8)


def _positive_number(tensor: Tensor) -> float:
    array = tensor.read()
    numbers = array._replace(data=array.data.ravel()[:2]).widened()
    if numbers.size != 1 or not 0 < numbers[0] < math.inf:
        raise ValueError(f"{tensor.name} is not one positive number")
    return float(numbers[0])

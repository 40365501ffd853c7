"""Decode MLX's modules. `weight` holds each row's codes as a stream of bits, and `scales` a number for each group."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fewbits._arrays import dense
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.bit_fields import unpacked
from fewbits._checkpoints.decoders.mlx.modes import AFFINE, QUANTIZATION, Mode, in_words, stated_mode
from fewbits._checkpoints.decoders.parts import Parts, decoded_from_codes, decoded_tensor
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import FORMATS, as_scheme
from fewbits._kernels.cpu.affine.records import records_from
from fewbits._ops import Quantized, dequantize

_PARTS = ("weight", "scales", "biases", "global_scale")
_FLOATS = ("bfloat16", "float16", "float32")
#: A `global_scale` is an expert's largest magnitude, for which the largest code has the largest scale.
_LARGEST_NVFP4 = 6 * 448


class Stored(NamedTuple):
    """One tensor of mlx-lm's model."""

    shape: tuple[int, ...]
    #: Its values. A quantized stack is one matrix here, with its experts one below the other.
    tensor: Tensor
    is_decoded: bool = False


def parts_of_modules(checkpoint: Checkpoint) -> dict[str, Parts]:
    """Find the quantized modules, by the dtype of their codes."""
    modules = [each.name.removesuffix(".weight") for each in checkpoint.tensors if _are_codes(each)]
    return {
        module: {part: checkpoint[f"{module}.{part}"] for part in _PARTS if f"{module}.{part}" in checkpoint}
        for module in modules
    }


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Return every tensor under its name in the files, decoded. Refuse a config that does not describe them."""
    quantization = checkpoint.config.get(QUANTIZATION)
    stored = {tensor.name: Stored(tensor.shape, tensor) for tensor in checkpoint.tensors}
    for module, parts in parts_of_modules(checkpoint).items():
        try:
            decoded = _decoded(module, parts, quantization)
        except ValueError as error:
            raise ValueError(f"{checkpoint.label}: cannot decode {module}.weight: {error}") from None
        for tensor in parts.values():
            del stored[tensor.name]
        stored[f"{module}.weight"] = decoded
    _check_none_is_left(stored, quantization, checkpoint.label)
    return stored


def _are_codes(tensor: Tensor) -> bool:
    return tensor.dtype == "uint32" and tensor.name.endswith(".weight") and len(tensor.shape) > 1


def _check_none_is_left(stored: Mapping[str, Stored], quantization: Any, label: str) -> None:
    for name, own in stored.items():
        module, _, part = name.rpartition(".")
        if part in ("scales", "biases"):
            raise ValueError(f"{label} has {name}, but no codes of uint32 in {module}.weight")
        if part == "weight" and not own.is_decoded and isinstance(quantization, Mapping) and quantization.get(module):
            raise ValueError(f"the config.json of {label} says that {module} is quantized, but it is stored plain")


def _decoded(module: str, parts: Parts, quantization: Any) -> Stored:
    if not isinstance(quantization, Mapping):
        raise ValueError(f"config.json has no {QUANTIZATION} that gives its bits and group size")
    mode = stated_mode(quantization, module)
    if mode is None:
        raise ValueError("config.json says that it is not quantized")
    _check_parts(parts, mode)

    *outer, groups = parts["scales"].shape
    rows = math.prod(outer)
    shape = (rows, groups * mode.group_size)
    matrices = {part: parts[part].reshaped(rows, parts[part].shape[-1]) for part in _PARTS[:3] if part in parts}
    if mode.mode == AFFINE:
        tensor = _affine(f"{module}.weight", shape, matrices, mode)
    else:
        tensor = _of_floats(f"{module}.weight", shape, matrices, mode, parts.get("global_scale"))
    return Stored((*outer, shape[1]), tensor, is_decoded=True)


def _check_parts(parts: Parts, mode: Mode) -> None:
    stated = f"config.json gives it {in_words(mode)}"
    is_affine = mode.mode == AFFINE
    numbers = ("scales", "biases") if is_affine else ("scales",)
    *outer, words = parts["weight"].shape
    # With true division, a row that is not whole groups equals no shape.
    groups = 32 * words / (mode.bits * mode.group_size)
    for part in numbers:
        tensor = parts.get(part)
        if tensor is None:
            raise ValueError(f"{stated}, but it has no {part}")
        if tensor.dtype not in (_FLOATS if is_affine else ("uint8",)):
            raise ValueError(f"{stated}, but its {part} are {tensor.dtype}")
        if tensor.shape != (*outer, groups):
            raise ValueError(f"{stated}, but its codes have the shape {(*outer, words)} and its {part} {tensor.shape}")
    if "biases" in parts and not is_affine:
        raise ValueError(f"{stated}, but it has biases")
    if "global_scale" in parts and (mode.mode != "nvfp4" or parts["global_scale"].shape != tuple(outer[:-1])):
        raise ValueError("it has a global_scale, which only nvfp4 takes, with one number for each expert")


def _affine(name: str, shape: tuple[int, int], parts: Parts, mode: Mode) -> Tensor:
    codes = parts["weight"]
    scales = parts["scales"]
    biases = parts["biases"]

    def decode(start: int, stop: int) -> Any:
        steps = unpacked(codes.rows(start, stop).data, mode.bits, shape[1])
        values = steps.astype(np.float32).reshape(stop - start, -1, mode.group_size)
        values *= scales.rows(start, stop).converted(np.float32)[..., None]
        values += biases.rows(start, stop).converted(np.float32)[..., None]
        return values.reshape(stop - start, shape[1])

    # Our formats have neither one bit nor float32 scales.
    if f"mlx{mode.bits}" not in FORMATS or scales.dtype == "float32" or scales.dtype != biases.dtype:
        return decoded_tensor(name, shape, decode)
    scheme = as_scheme(f"mlx{mode.bits}:block={mode.group_size},scale_type={scales.dtype}")

    def read_codes(start: int, stop: int) -> Quantized:
        stream = dense(codes.rows(start, stop).data).view(np.uint8)
        lines = [part.rows(start, stop).data.view(np.uint16) for part in (scales, biases)]
        records = records_from(scheme.format, stream, *lines)
        no_scales = np.empty((stop - start, 0), np.float16)
        return Quantized(records, no_scales, shape=(stop - start, shape[1]), scheme=scheme)

    return decoded_from_codes(name, shape, read_codes)


def _of_floats(name: str, shape: tuple[int, int], parts: Parts, mode: Mode, largest: Tensor | None) -> Tensor:
    scheme = as_scheme(mode.mode)
    tensor_scale = 1.0 if scheme.format.has_tensor_scale else None

    def read_codes(start: int, stop: int) -> Quantized:
        codes = dense(parts["weight"].rows(start, stop).data).view(np.uint8)
        scales = parts["scales"].rows(start, stop).data
        return Quantized(codes, scales, shape=(stop - start, shape[1]), scheme=scheme, tensor_scale=tensor_scale)

    if largest is None:
        return decoded_from_codes(name, shape, read_codes)

    def decode(start: int, stop: int) -> Any:
        by_expert = largest.read().converted(np.float32).reshape(-1) / np.float32(_LARGEST_NVFP4)
        experts = np.arange(start, stop) // (shape[0] // len(by_expert))
        return dequantize(read_codes(start, stop)) * by_expert[experts, None]

    return decoded_tensor(name, shape, decode)

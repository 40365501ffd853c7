"""Decode MXFP4, NVFP4 and MXFP6, as compressed-tensors, ModelOpt and DeepSeek store them."""

from typing import Any

import numpy as np

from fewbits._checkpoints.decoders.parts import (
    E8M0_DTYPES,
    Parts,
    decoded_from_codes,
    decoded_tensor,
    mismatch_error,
    positive_number,
    row_bytes,
)
from fewbits._checkpoints.tensor import Tensor
from fewbits._ops import Quantized

_E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def decoded_fp4(name: str, codes: Tensor, scales: Tensor, parts: Parts) -> Tensor:
    """Decode MXFP4 or NVFP4. A byte holds two codes, the first in its low four bits."""
    columns = 2 * codes.shape[-1]
    shape = (*codes.shape[:-1], columns)
    # With true division, a row that is not whole blocks equals no shape.
    has_blocks_of_16 = scales.shape == (*shape[:-1], columns / 16)
    has_blocks_of_32 = scales.shape == (*shape[:-1], columns / 32)
    if scales.dtype in E8M0_DTYPES and has_blocks_of_32:
        return _decoded(name, shape, codes, scales, "mxfp4")
    if scales.dtype == "float8_e4m3fn" and has_blocks_of_32:  # ModelOpt writes these for FP8 activations.
        return _decoded(name, shape, codes, scales, "nvfp4:block=32", _tensor_scale(parts))
    if scales.dtype == "float8_e4m3fn" and has_blocks_of_16:
        return _decoded(name, shape, codes, scales, "nvfp4", _tensor_scale(parts))
    raise mismatch_error(codes, scales)


def decoded_mxfp6(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Decode E2M3, of which three bytes hold four codes."""
    if scales.dtype not in E8M0_DTYPES:
        raise mismatch_error(codes, scales)
    shape = (*codes.shape[:-1], 32 * scales.shape[-1])
    return _decoded(name, shape, codes, scales, "mxfp6_e2m3")


def decoded_fp4_with_float_scales(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Decode MXFP4 whose scales were widened, as transformers may save them."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])

    def decode(start: int, stop: int) -> Any:
        packed = row_bytes(codes, start, stop)
        factors = scales.rows(start, stop).converted(np.float32)
        nibbles = np.stack([packed & 15, packed >> 4], axis=-1)
        blocks = _E2M1_VALUES[nibbles].reshape(*factors.shape, 32)
        return (blocks * factors[..., None]).reshape(stop - start, *shape[1:])

    return decoded_tensor(name, shape, decode)


def _tensor_scale(parts: Parts) -> float:
    """Return NVFP4's scale for the whole tensor. compressed-tensors stores a divisor, and ModelOpt a multiplier."""
    if "weight_global_scale" in parts:
        return 1 / positive_number(parts["weight_global_scale"])
    if "weight_scale_2" in parts:
        return positive_number(parts["weight_scale_2"])
    raise ValueError("it is NVFP4, but has no weight_global_scale or weight_scale_2")


def _decoded(
    name: str, shape: tuple[int, ...], codes: Tensor, scales: Tensor, scheme: str, tensor_scale: float | None = None
) -> Tensor:
    def read_codes(start: int, stop: int) -> Quantized:
        return Quantized(
            row_bytes(codes, start, stop),
            row_bytes(scales, start, stop),
            shape=(stop - start, *shape[1:]),
            scheme=scheme,
            tensor_scale=tensor_scale,
        )

    return decoded_from_codes(name, shape, read_codes)

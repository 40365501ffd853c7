"""Choose the decoder for a weight that is stored as codes and scales. Their dtypes and shapes tell the layout."""

from typing import Any

from fewbits._checkpoints.decoders import microscaling, modelopt, scaled
from fewbits._checkpoints.decoders.parts import E8M0_DTYPES, Parts
from fewbits._checkpoints.tensor import Tensor

#: What the decoders read, or know to hold nothing that changes a weight.
WEIGHT_PARTS = (
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
    "scale",
    "weight_scale",
    "weight_scale_inv",
    "weight_global_scale",
    "weight_scale_2",
)


def decoded_weight(name: str, codes: Tensor, scales: Tensor, parts: Parts, options: dict[str, Any]) -> Tensor:
    """Return the weight's real values. `options`, the quantization_config, settles what the shapes leave open."""
    if len(codes.shape) < 2:
        raise ValueError(f"its codes have the shape {codes.shape}")
    is_matrix = len(codes.shape) == 2
    if is_matrix and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):
        # ModelOpt keeps the axes over which it took each tile's maximum.
        scales = scales.reshaped(*scales.shape[::2])

    if codes.dtype == "uint8":
        if is_matrix and scales.shape[:-1] == (2 * codes.shape[0],):
            return modelopt.decoded_int4(name, codes, scales)
        if _has_blocks_of(24, codes, scales):  # 32 values of 6 bits.
            return microscaling.decoded_mxfp6(name, codes, scales)
        return microscaling.decoded_fp4(name, codes, scales, parts)
    # DeepSeek-V4 keeps two FP4 codes in each int8, so a scale for 32 values covers 16 bytes.
    if codes.dtype == "int8" and _has_blocks_of(16, codes, scales):
        if scales.dtype in E8M0_DTYPES:
            return microscaling.decoded_fp4(name, codes, scales, parts)
        if options.get("quant_method") == "fp8":
            return microscaling.decoded_fp4_with_float_scales(name, codes, scales)
    return scaled.decoded_weight(name, codes, scales, parts, options)


def _has_blocks_of(block_bytes: int, codes: Tensor, scales: Tensor) -> bool:
    # With true division, a row that is not whole blocks equals no shape.
    return scales.shape == (*codes.shape[:-1], codes.shape[-1] / block_bytes)

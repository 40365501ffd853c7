"""MLX's affine codes under `scale=minmax`, one block at a time."""

import ml_dtypes
import numpy as np

SCALE_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def finite_values_of(scale_type):
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(SCALE_TYPES[scale_type]).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


def round_trip(rows, bits, block, scale_type):
    """The bias is the block's minimum rounded down, and the scale is the least that then reaches its maximum."""
    stored = finite_values_of(scale_type)
    top = 2**bits - 1
    decoded = np.empty(rows.shape, np.float32)
    for row, result in zip(rows.astype(np.float32), decoded, strict=True):
        for start in range(0, len(row), block):
            values = row[start : start + block]
            bias = stored[stored <= values.min()].max()
            scale = stored[stored >= (float(values.max()) - bias) / top].min()
            codes = np.rint((values - np.float32(bias)) / np.float32(scale or np.inf)).clip(0, top)
            result[start : start + block] = codes.astype(np.float64) * scale + bias
    return decoded

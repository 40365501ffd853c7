"""Quantizing by table look-up, as docs/formats.md defines it.

Nothing is divided to round: a value is compared with midpoint * scale, which float64 holds exactly.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.reference.philox import words


def magnitudes(dtype, bits):
    with np.errstate(invalid="ignore"):
        values = np.arange(2 ** (bits - 1)).astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float64)
    return values[np.isfinite(values)]


class Spec(NamedTuple):
    grid: np.ndarray  # Magnitudes. For integers, the last is reached only below zero.
    bits: int
    block: int = 32
    scales: np.ndarray | None = None  # None is E8M0.
    integer: bool = False

    @property
    def largest(self):
        return self.grid[-1 - self.integer]


E2M1, E4M3 = magnitudes(ml_dtypes.float4_e2m1fn, 4), magnitudes(ml_dtypes.float8_e4m3fn, 8)
SPECS = {
    "mx4": Spec(E2M1, 4),
    "mxfp4": Spec(E2M1, 4),
    "mxfp6_e2m3": Spec(magnitudes(ml_dtypes.float6_e2m3fn, 6), 6),
    "mxfp6_e3m2": Spec(magnitudes(ml_dtypes.float6_e3m2fn, 6), 6),
    "mxfp8_e4m3": Spec(E4M3, 8),
    "mxfp8_e5m2": Spec(magnitudes(ml_dtypes.float8_e5m2, 8), 8),
    "mxint8": Spec(np.arange(129) / 64, 8, integer=True),
    "nvfp4": Spec(E2M1, 4, 16, E4M3),
    "int4": Spec(np.arange(9.0), 4, 32, magnitudes(np.float16, 16), integer=True),
    "int8": Spec(np.arange(129.0), 8, 32, magnitudes(np.float16, 16), integer=True),
}


class Result(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray  # Codes, as integers.
    tensor_scale: float
    decoded: np.ndarray


def nearest_index(magnitude, grid, rounding="half_even"):
    midpoints = (grid[:-1] + grid[1:]) / 2
    down, up = np.searchsorted(midpoints, magnitude, "left"), np.searchsorted(midpoints, magnitude, "right")
    return {"half_zero": down, "half_away": up, "half_even": np.where(down % 2, up, down)}[rounding]


def power_code(peak, name, rule, noise):
    spec = SPECS[name]
    if peak == 0:
        return 0
    half, exponent = math.frexp(peak)
    m, k = 2 * Fraction(half), exponent - 1
    top = math.frexp(spec.largest)[1] - 1
    step = Fraction(spec.grid[-1] - spec.grid[-2]) / 2**top
    up = {
        "floor": False,
        "ceil": m > 1,
        "rceil": m * 2**top > spec.largest,
        "nearest": m * m > 2,
        "even": m > 2 - step / 2 if name == "mx4" else m >= 2 - step / 2,
        "stochastic": m + step * Fraction(int(noise), 2**32) >= 2,
    }[rule]
    return min(max(k + up - top + 127, 0), 254 if k >= 128 else 254 - top)


def absmax_code(peak, spec, tensor_scale, rounding):
    reach = spec.scales * tensor_scale
    if rounding == "stochastic":
        code = np.searchsorted(reach * spec.largest, peak)
    else:
        code = max(int(nearest_index(peak, reach * spec.largest)), int(peak > 0))
        code += int(spec.integer and peak > reach[code] * (spec.largest + 0.5))
    return min(int(code), len(spec.scales) - 1)


def scale_value(spec, code, tensor_scale=1.0):
    return 2.0 ** (int(code) - 127) if spec.scales is None else spec.scales[code] * tensor_scale


def round_block(values, spec, scale, rounding, uniform=None):
    """The elements' codes and decoded values."""
    negative = np.signbit(values)
    magnitude = np.minimum(np.abs(values), np.where(negative, spec.grid[-1], spec.largest) * scale)
    grid = spec.grid * (scale or 1)
    index = nearest_index(magnitude, grid, "half_even" if rounding == "stochastic" else rounding)
    if rounding == "stochastic":
        other = index + np.sign(magnitude - grid[index]).astype(int)
        index = np.where(uniform * np.abs(grid[other] - grid[index]) < np.abs(magnitude - grid[index]), other, index)
    codes = np.where(negative, -index % 2**spec.bits if spec.integer else index + 2 ** (spec.bits - 1), index)
    return codes, np.copysign(spec.grid[index] * scale, values)


def pack(codes, bits):
    each_bit = (codes[..., None] >> np.arange(bits)) & 1
    return np.packbits(each_bit.reshape(*codes.shape[:-1], -1).astype(np.uint8), axis=-1, bitorder="little")


def default_tensor_scale(x):
    peak = np.abs(x[np.isfinite(x)]).max(initial=0)
    ideal = min(peak / 2688, float(np.finfo(np.float32).max))
    if ideal < 2.0**-126:
        return max(1, math.ceil(ideal * 2.0**149)) * 2.0**-149 if peak else 1.0
    return float(np.float32(ideal))


def quantize(x, name, *, scale=None, rounding=None, block=None, tensor_scale=None, seed=0):
    """Blocks run along the last axis."""
    spec, x = SPECS[name], np.asarray(x).astype(np.float64)
    block = block or spec.block
    rounding = rounding or ("half_away" if name == "mx4" else "half_even")
    scale = scale or ("nearest" if name == "mx4" else "rceil" if rounding == "stochastic" else "floor")
    tensor_scale = tensor_scale or (default_tensor_scale(x) if name == "nvfp4" else 1.0)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
    blocks = padded.reshape(-1, block)
    span = -(-block // 16) * 16
    scale_noise = words(seed, 2, len(blocks))[:, 0] if scale == "stochastic" else np.zeros(len(blocks))
    uniform = np.zeros(blocks.shape)
    if rounding == "stochastic":
        uniform = ((words(seed, 1, len(blocks) * span // 4).reshape(-1, span)[:, :block] >> 8) | 1) / 2**24

    codes, decoded, scales = np.zeros(blocks.shape, int), np.full(blocks.shape, np.nan), np.zeros(len(blocks), int)
    for i, values in enumerate(blocks):
        peak = np.abs(values).max()
        if not np.isfinite(peak):
            scales[i] = 0xFF if spec.scales is None else 0x7F if name == "nvfp4" else 0x7E00
            continue
        if spec.scales is None:
            scales[i] = power_code(peak, name, scale, scale_noise[i])
        else:
            scales[i] = absmax_code(peak, spec, tensor_scale, rounding)
        size = scale_value(spec, scales[i], tensor_scale)
        codes[i], decoded[i] = round_block(values, spec, size, rounding, uniform[i])
    return Result(
        pack(codes.reshape(padded.shape), spec.bits),
        scales.reshape(*x.shape[:-1], -1),
        tensor_scale,
        decoded.reshape(padded.shape)[..., : x.shape[-1]],
    )


def narrow(values, dtype):
    """float64 values in `dtype`: rounded once, and saturated."""
    if np.dtype(dtype).itemsize > 2:
        return np.clip(values, -float(np.finfo(dtype).max), float(np.finfo(dtype).max)).astype(dtype)
    grid = magnitudes(dtype, 16)
    return np.where(np.isnan(values), np.nan, np.copysign(grid[nearest_index(abs(values), grid)], values)).astype(dtype)

"""Choosing the scales of blocks, and what their codes stand for: one lane for each block."""

from typing import NamedTuple

import numpy as np

from fewbits._formats import FLOAT16, FLOAT32, Minifloat
from fewbits._kernels.arithmetic.floats import from_bits
from fewbits._kernels.arithmetic.grid import decode_magnitude, encode_magnitude, grid_of
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, minimum, where

NAN_CODES = {"e8m0": 0xFF, "e4m3": 0x7F, "float16": 0x7E00, "float32": 0x7FC00000}


class Extent(NamedTuple):
    """Magnitudes, not finite if a value is not. Where a format needs only the larger of the two, both are that."""

    above: Vector
    below: Vector

    @property
    def largest(self) -> Vector:
        return maximum(self.above.bits, self.below.bits).view(self.above.dtype)


class Scale(NamedTuple):
    """One block's scale, the tensor's included."""

    value: Vector
    #: What brings a value to the elements' range: a multiplier for a power of two, otherwise a divisor.
    factor: Vector
    #: Roughly 1 / factor, in float32.
    reciprocal: Vector
    zero_point: Vector


def codes_by_rule(rules: Rules, extent: Extent, first: Vector) -> Vector:
    """The scale codes, as int32 and without a sign, that the scheme's rule gives these blocks."""
    maxima = extent.largest
    if not rules.variant.scales_are_powers:
        codes = _float_codes(rules, extent)
    elif rules.variant.random_scale:
        noise = rules.noise.of_blocks(rules.seed, rules.first_block + first, is_shared=rules.variant.shares_scale)
        codes = exponent_codes(rules, maxima, (noise.astype(np.uint64) * (rules.numbers.carry * 2.0**-32)).bits)
    else:
        codes = exponent_codes(rules, maxima, rules.numbers.carry)
    return where(maxima < np.inf, codes, NAN_CODES[rules.variant.scale_name])


def exponent_codes(rules: Rules, maxima: Vector, carry: Vector | int) -> Vector:
    exponent = ((maxima.astype(np.float64).bits + carry).view(np.uint64) >> 52).astype(np.int32) - 1023
    return minimum(maximum(exponent + 127 - rules.numbers.headroom, 0), largest_code(rules, maxima))


def largest_code(rules: Rules, maxima: Vector) -> Vector:
    scale_type = rules.variant.scale_type
    if isinstance(scale_type, Minifloat):
        code = encode_magnitude(full(1, scale_type.max, np.float64), grid_of(scale_type)).astype(np.int32)
        return code & -code_unit(rules)
    # Rounding up must not carry a float32 out of range, but a float64 that is already beyond it may use every byte.
    top_byte = full(LANES, rules.numbers.top_byte, np.int32)
    return where(maxima < 2.0**128, top_byte, 254) if maxima.dtype == np.float64 else top_byte


def code_unit(rules: Rules) -> Vector:
    """The gap between the codes of neighbouring scales, and the least code but zero."""
    return full(1, rules.numbers.scale_unit if rules.variant.is_integer else 1, np.int32)


def _float_codes(rules: Rules, extent: Extent) -> Vector:
    """`absmax` and `minmax`."""
    variant, largest = rules.variant, rules.numbers.largest
    assert isinstance(variant.scale_type, Minifloat)
    above, below, needed = (reach.astype(np.float64) for reach in (*extent, extent.largest))
    must_hold = variant.rounding == "stochastic"
    if variant.has_zero_points:
        # The zero point is a whole number, which can cost a step where nothing may clip.
        needed = above + below
        needed = where(minimum(above, below) > 0, needed * (largest / (largest - 1)), needed) if must_hold else needed
    elif variant.codebook and must_hold:
        needed = maximum(needed, minimum(above, below) * (variant.codebook.max / variant.codebook.values[-1]))

    ideal = minimum(needed / (largest * rules.tensor_scale), variant.scale_type.max)
    unit, codes = code_unit(rules), encode_magnitude(ideal, grid_of(variant.scale_type)).astype(np.int32)
    if variant.is_integer:
        codes = minimum((codes + (unit >> 1)) & -unit, largest_code(rules, needed))
    # A scale that underflowed would wipe out its block. That is better only where no element is zero.
    least_reach = 0 if variant.holds_zero else rules.numbers.least_reach
    codes = where(needed > least_reach, maximum(codes, unit), 0)
    if not (must_hold or variant.is_integer):
        return codes
    scale = scale_values(rules, codes).astype(np.float64)
    if must_hold:
        clips = scale * largest < needed
    else:
        offset = zero_points_for(rules, extent, codes).astype(np.float64)
        clips = (scale * (largest + 0.5) < extent.largest.astype(np.float64)) | (
            scale * (largest + 0.5 - offset) < above
        )
    return minimum(where(clips, codes + unit, codes), largest_code(rules, needed))


def zero_points_for(rules: Rules, extent: Extent, codes: Vector) -> Vector:
    """The code of zero that puts each block's lowest value at code 0."""
    if not rules.variant.has_zero_points:
        return full(LANES, 0, np.int32)
    scale = scale_values(rules, codes).astype(np.float64)
    above, below, largest = extent.above.astype(np.float64), extent.below.astype(np.float64), rules.numbers.largest
    steps = where(scale > 0, minimum(below / scale, largest), 0.0)
    # Where even the largest scale cannot hold the range, both signs keep their share of the codes.
    is_too_wide = (codes == largest_code(rules, above)) & (above + below > scale * (largest + 1))
    steps = where(is_too_wide, largest / (1 + above / below), steps)
    nearest = (steps + 2.0**52) - 2.0**52
    return (where(nearest < steps, nearest + 1, nearest) if rules.variant.rounding == "stochastic" else nearest).astype(
        np.int32
    )


def with_signs(rules: Rules, extent: Extent, codes: Vector) -> Vector:
    """An asymmetric codebook is longer below zero, so a block that reaches further above gets a negative scale."""
    if not rules.variant.has_signed_scales:
        return codes
    is_flipped = (extent.above > extent.below) & (extent.largest < np.inf)
    return where(is_flipped, codes | 1 << (rules.variant.scale_type.bits - 1), codes)


def scale_values(rules: Rules, codes: Vector) -> Vector:
    """What int32 scale codes stand for, times the tensor scale."""
    variant = rules.variant
    if variant.scale_type == FLOAT16:
        values = from_bits("float16", codes.astype(np.int16))
    elif variant.scale_type == FLOAT32:
        values = codes.view(np.float32)
    elif isinstance(variant.scale_type, Minifloat):
        magnitude = decode_magnitude(codes & 0x7F, grid_of(variant.scale_type))
        values = where(magnitude > variant.scale_type.max, np.nan, where(codes > 0x7F, -magnitude, magnitude))
    else:
        values = where(codes == NAN_CODES["e8m0"], np.nan, _power_of_two(codes))
    values = values.astype(variant.exact_dtype)
    return values * rules.tensor_scale if variant.has_tensor_scale else values


def scale_from(rules: Rules, codes: Vector, zero_points: Vector) -> Scale:
    values = scale_values(rules, codes)
    if rules.variant.scales_are_powers:
        factors = _power_of_two(254 - codes).astype(values.dtype)
    else:
        factors = where(values == 0, 1.0, values)
    # NaN where a float32 reciprocal would be imprecise.
    reciprocals = 1 / factors.astype(np.float32)
    reciprocals = where((reciprocals > 2.0**-120) & (reciprocals < 2.0**120), reciprocals, np.nan)
    return Scale(values, factors, reciprocals, zero_points)


def _power_of_two(codes: Vector) -> Vector:
    # Byte 0 is a subnormal float32.
    return maximum(codes << 23, 1 << 22).view(np.float32)

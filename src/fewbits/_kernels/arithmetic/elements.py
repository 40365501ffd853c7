"""Scaling, rounding, encoding and decoding a vector of elements that share one scale."""

import numpy as np

from fewbits._kernels.arithmetic.codebooks import gap_around, nearest_code, nearest_code_under, value_of
from fewbits._kernels.arithmetic.control import rarely
from fewbits._kernels.arithmetic.emitter import emitter
from fewbits._kernels.arithmetic.floats import saturate
from fewbits._kernels.arithmetic.grid import (
    decode_magnitude,
    encode_low_byte,
    of_magnitudes,
    round_stochastically,
    round_to_grid,
    spacing,
    with_ties_broken,
)
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.remainder import quotient_by_remainder
from fewbits._kernels.arithmetic.scales import Scale
from fewbits._kernels.arithmetic.vector import Vector, copysign, full, maximum, minimum, multiply_add, where

#: More ULPs than the three roundings of a rough quotient can move it.
_DOUBT = 8


def encoded(rules: Rules, values: Vector, scale: Scale, index: Vector, word: str = "uint8") -> Vector:
    """The `element_codes`, or garbage under a scale of NaN. `index` is the first lane's position, for random bits."""
    if (code := _code_by_limits(rules, values, scale)) is not None:
        return code.astype(word)
    unrounded, near = _prepare(rules, values, scale, index)
    return element_codes(rules, values, unrounded, scale.zero_point, near, word)


def rounded(rules: Rules, values: Vector, scale: Scale, index: Vector) -> Vector:
    """The elements that the values become: for a minifloat, without their signs."""
    if rules.variant.codebook and (code := _code_by_limits(rules, values, scale)) is not None:
        return value_of(code, rules.variant.codebook)
    return nearest_element(rules, *_prepare(rules, values, scale, index))


def round_trip(rules: Rules, values: Vector, scale: Scale, index: Vector, dtype: str) -> Vector:
    """What the values decode to, within the range of `dtype`."""
    elements = rounded(rules, values, scale, index)
    if rules.variant.is_minifloat:
        elements = _with_zero(rules, copysign(elements, values.astype(elements.dtype)))
    exact = np.float64 if dtype == "float64" else scale.value.dtype
    return saturate(dtype, elements.astype(exact) * scale.value)


def decoded_codes(rules: Rules, code: Vector, scale: Scale) -> Vector:
    """Decode int32 lanes that have a code in the top bits of each, and garbage below."""
    variant, numbers, bits = rules.variant, rules.numbers, rules.variant.element_bits
    if variant.codebook or variant.has_zero_points:
        unsigned = (code.view(np.uint32) >> (32 - bits)).bits
        elements = (
            value_of(unsigned, variant.codebook)
            if variant.codebook
            else (unsigned - scale.zero_point).astype(np.float32)
        )
    elif variant.is_integer:
        elements = (code >> (32 - bits)).astype(np.float32) * numbers.smallest_normal
    else:
        magnitude = decode_magnitude((code & 0x7FFFFFFF) >> (32 - bits), rules.grid)
        elements = _with_zero(rules, copysign(magnitude, code.view(np.float32)))
    decoded = saturate(variant.dtype, elements.astype(variant.exact_dtype) * scale.value)
    if bits == 8 and variant.is_minifloat:
        # We never write E4M3's and E5M2's codes for NaN and infinity, but others may.
        is_first_beyond = (code & 0x03000000) == 0
        special = where(is_first_beyond, copysign(numbers.beyond_largest, elements) * scale.value, np.nan)
        decoded = where(abs(elements) > numbers.largest, special.astype(decoded.dtype), decoded)
    return decoded


def element_codes(
    rules: Rules, signs: Vector, unrounded: Vector, zero_point: Vector, near: Vector | None = None, word: str = "uint8"
) -> Vector:
    """One code a lane, for values that are scaled and clamped. A wider `word` has garbage above its lowest byte."""
    bits = rules.variant.element_bits
    if rules.variant.codebook:
        return nearest_code(unrounded, rules.variant.codebook, rules.variant.rounding).astype(word)
    if rules.variant.is_integer:
        code = (unrounded + _integer_pivot(rules, unrounded)).bits.astype(word)
        return code + zero_point.astype(word) if rules.variant.has_zero_points else code & ((1 << bits) - 1)
    biased, bias = encode_low_byte(unrounded, rules.grid, near)
    sign = (signs.view(f"u{signs.dtype.itemsize}") >> (8 * signs.dtype.itemsize - 1)) << (bits - 1)
    return (biased.astype(np.int32) + sign.astype(np.int32)).astype(word) - bias


def unsigned_if_symmetric(rules: Rules, values: Vector) -> Vector:
    """Minifloats are rounded by magnitude. The others are not the same on both sides of zero."""
    return abs(values) if rules.variant.is_minifloat else values


def clamp(rules: Rules, scaled: Vector, zero_point: Vector) -> Vector:
    variant, lowest, largest = rules.variant, rules.numbers.lowest, rules.numbers.largest
    if variant.codebook:
        largest = variant.codebook.values[-1]
    elif variant.has_zero_points:
        offset = zero_point.astype(np.float64 if zero_point.lanes == 1 else scaled.dtype)
        lowest, largest = lowest - offset, largest - offset
    if variant.is_minifloat:
        return of_magnitudes(minimum, scaled, largest)
    return maximum(minimum(scaled, largest), lowest)


def nearest_element(rules: Rules, clamped: Vector, near: Vector | None = None) -> Vector:
    if codebook := rules.variant.codebook:
        return value_of(nearest_code(clamped, codebook, rules.variant.rounding), codebook).astype(clamped.dtype)
    if rules.variant.is_minifloat:
        return round_to_grid(clamped, rules.grid, near)
    pivot = _integer_pivot(rules, clamped)
    return (clamped + pivot) - pivot


def element_spacing(rules: Rules, clamped: Vector) -> Vector:
    if rules.variant.codebook:
        return gap_around(clamped, rules.variant.codebook)
    if rules.variant.is_integer:
        return full(clamped.lanes, rules.numbers.smallest_normal, clamped.dtype)
    return spacing(clamped, rules.grid)


def _code_by_limits(rules: Rules, values: Vector, scale: Scale) -> Vector | None:
    """For a codebook whose quotients would need float64, if all the values share a scale."""
    variant = rules.variant
    if not variant.codebook or variant.exact_dtype == values.dtype or variant.rounding == "stochastic":
        return None
    is_shared = scale.factor.lanes == 1 and not variant.has_signed_scales
    return nearest_code_under(values, scale.factor, variant.codebook, variant.rounding) if is_shared else None


def _prepare(rules: Rules, values: Vector, scale: Scale, index: Vector) -> tuple[Vector, Vector | None]:
    """Scale and clamp, then adjust so that rounding with ties to even gives what the scheme's rounding would.

    The second result is the `near` of `round_to_grid`.
    """
    variant = rules.variant
    if variant.exact_dtype == values.dtype or not variant.is_minifloat or variant.rounding == "stochastic":
        return _prepare_exactly(rules, values, scale, index), None
    if emitter.get().is_tiled:
        quotient, rough = quotient_by_remainder(abs(values), scale.factor, rules.grid, rules.numbers.largest)
        return with_ties_broken(quotient, variant.rounding), rough
    # Dividing in float64 takes three times as long, and matters only within a few ULPs of a tie. Ties end in
    # many zero bits. So would zero, but for the small addend; so does NaN, the mark of an unusable reciprocal.
    rough = multiply_add(abs(values), scale.reciprocal, 1e-12)
    low_bits = 0x3FFFFF >> full(1, rules.numbers.mantissa_bits, np.int32)
    is_doubtful = ((rough.bits + _DOUBT) & (low_bits & -2 * _DOUBT)) == 0

    def exactly() -> Vector:
        return nearest_element(rules, _prepare_exactly(rules, values, scale, index)).astype(np.float32)

    return rarely(is_doubtful, exactly, clamp(rules, rough, scale.zero_point)), None


def _prepare_exactly(rules: Rules, values: Vector, scale: Scale, index: Vector) -> Vector:
    variant = rules.variant
    exact = unsigned_if_symmetric(rules, values).astype(variant.exact_dtype)
    scaled = clamp(rules, exact * scale.factor if variant.scales_are_powers else exact / scale.factor, scale.zero_point)
    if variant.flushes:
        scaled = where(scaled < rules.numbers.smallest_normal, 0.0, scaled)
    if variant.codebook and variant.rounding != "stochastic":
        return scaled
    if variant.rounding != "stochastic":
        return with_ties_broken(scaled, variant.rounding)
    words = rules.noise.of_elements(rules.seed, rules.first_block * rules.span + index)
    return round_stochastically(scaled, nearest_element(rules, scaled), element_spacing(rules, scaled), words)


def _integer_pivot(rules: Rules, like: Vector) -> Vector:
    """A number whose ULP is one step, and whose low bits after an addition are the two's complement code."""
    return rules.numbers.smallest_normal * (1.5 * 2.0 ** np.finfo(like.dtype).nmant)  # type: ignore[no-any-return]


def _with_zero(rules: Rules, elements: Vector) -> Vector:
    is_like_mx4 = rules.variant.element_bits == 4 and rules.variant.scales_are_powers
    return elements + rules.numbers.zero if is_like_mx4 else elements

"""Choosing, storing and reading scales, for a tile of `LANES` blocks at a time: one lane for each block."""

from typing import Any, NamedTuple

import numpy as np

from fewbits._formats import FLOAT16, FLOAT32, Minifloat
from fewbits._kernels.cpu.elements import Scale
from fewbits._kernels.cpu.extents import Extent
from fewbits._kernels.cpu.floats import LANES, from_bits
from fewbits._kernels.cpu.grid import decode_magnitude, encode_magnitude, grid_of
from fewbits._kernels.cpu.philox import Stream, words_of
from fewbits._kernels.cpu.recipe import Rules
from fewbits._kernels.cpu.simd import (
    Pointer,
    Vector,
    constant,
    full,
    inlined,
    load,
    maximum,
    minimum,
    routine,
    scratch,
    spill,
    where,
)

_NAN_CODES = {"e8m0": 0xFF, "e4m3": 0x7F, "float16": 0x7E00, "float32": 0x7FC00000}


class Tile(NamedTuple):
    """A tile's scales in memory, where the loop over its blocks picks them up."""

    codes: Pointer
    values: Pointer
    factors: Pointer
    reciprocals: Pointer
    zero_points: Pointer


@inlined
def codes_by_rule(rules: Rules, extent: Extent, first: Vector) -> Vector:
    """The scale codes, as int32 and without a sign, that the scheme's rule gives these blocks."""
    maxima = extent.largest
    if not rules.variant.scales_are_powers:
        codes = _float_codes(rules, extent)
    elif rules.variant.random_scale:
        is_shared = rules.variant.shares_scale
        steps = constant([0] * LANES if is_shared else range(LANES), np.uint32)
        noise = words_of(rules.seed, Stream.SCALE_ROUNDING, 0 if is_shared else rules.first_block + first, steps)[0]
        codes = exponent_codes(rules, maxima, (noise.astype(np.uint64) * (rules.numbers.carry * 2.0**-32)).bits)
    else:
        codes = exponent_codes(rules, maxima, rules.numbers.carry)
    return where(maxima < np.inf, codes, _NAN_CODES[rules.variant.scale_name])


def exponent_codes(rules: Rules, maxima: Vector, carry: Vector | int) -> Vector:
    exponent = ((maxima.astype(np.float64).bits + carry).view(np.uint64) >> 52).astype(np.int32) - 1023
    return minimum(maximum(exponent + 127 - rules.numbers.headroom, 0), largest_code(rules, maxima))


def largest_code(rules: Rules, maxima: Vector) -> Vector:
    scale_type = rules.variant.scale_type
    if isinstance(scale_type, Minifloat):
        return encode_magnitude(full(1, scale_type.max, np.float64), grid_of(scale_type)).astype(np.int32)
    # Rounding up must not carry a float32 out of range, but a float64 that is already beyond it may use every byte.
    top_byte = full(LANES, rules.numbers.top_byte, np.int32)
    return where(maxima < 2.0**128, top_byte, 254) if maxima.dtype == np.float64 else top_byte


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
    # A scale that underflowed would wipe out its block.
    codes = where(needed > 0, maximum(encode_magnitude(ideal, grid_of(variant.scale_type)).astype(np.int32), 1), 0)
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
    return minimum(codes + clips.astype(np.int32), largest_code(rules, needed))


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
    """A lopsided codebook is longer below zero, so a block that reaches further above gets a negative scale."""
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
        values = where(codes == _NAN_CODES["e8m0"], np.nan, _power_of_two(codes))
    values = values.astype(variant.exact_dtype)
    return values * rules.tensor_scale if variant.has_tensor_scale else values


def _power_of_two(codes: Vector) -> Vector:
    # Byte 0 is a subnormal float32.
    return maximum(codes << 23, 1 << 22).view(np.float32)


@inlined
def tile_of(rules: Rules, codes: Vector, zero_points: Vector) -> Tile:
    values = scale_values(rules, codes)
    if rules.variant.scales_are_powers:
        factors = _power_of_two(254 - codes).astype(values.dtype)
    else:
        factors = where(values == 0, 1.0, values)
    # NaN where a float32 reciprocal would be imprecise.
    reciprocals = 1 / factors.astype(np.float32)
    reciprocals = where((reciprocals > 2.0**-120) & (reciprocals < 2.0**120), reciprocals, np.nan)
    return Tile(spill(codes), spill(values), spill(factors), spill(reciprocals), spill(zero_points))


@inlined
def scale_of(tile: Tile, block: Vector) -> Scale:
    return Scale(tile.values[block], tile.factors[block], tile.reciprocals[block], tile.zero_points[block])


class Stored(NamedTuple):
    """Where scales and zero points are kept. Strides are in bytes, and 0 if all blocks share one."""

    scales: Pointer
    scale_stride: Vector
    zero_points: Pointer
    zero_point_stride: Vector

    def scale_at(self, rules: Rules, index: Vector) -> Pointer:
        return (self.scales + index * self.scale_stride).of(f"u{rules.variant.scale_type.bits // 8}")


@inlined
def stored_at(*fields: Any) -> Stored:
    return Stored(*fields)


@inlined
def write_scale(rules: Rules, tile: Tile, block: Vector, stored: Stored, index: Vector) -> None:
    place = stored.scale_at(rules, index)
    place[0] = tile.codes[block].astype(place.dtype)
    if rules.variant.has_zero_points:
        stored.zero_points[index * stored.zero_point_stride] = tile.zero_points[block].astype(np.uint8)


@routine
def read_tile(rules: Rules, stored: Stored, first: int, blocks: int) -> Any:
    room = _room_for_tile()
    for block in range(blocks):
        _read_scale(rules, stored, first + block, room, block)
    return _tile_in(rules, room)


@inlined
def _room_for_tile() -> tuple[Pointer, Pointer]:
    return scratch(np.int32, LANES), scratch(np.int32, LANES)


@inlined
def _read_scale(rules: Rules, stored: Stored, index: Vector, room: tuple[Pointer, Pointer], block: Vector) -> None:
    room[0][block] = stored.scale_at(rules, index)[0].astype(np.int32)
    if rules.variant.has_zero_points:
        room[1][block] = stored.zero_points[index * stored.zero_point_stride].astype(np.int32)


@inlined
def _tile_in(rules: Rules, room: tuple[Pointer, Pointer]) -> Any:
    return tile_of(rules, *(load(part, 0, LANES) for part in room))

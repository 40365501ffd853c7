"""Keeping, storing and reading scales, for a tile of `LANES` blocks at a time: one lane for each block."""

from typing import Any, NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.recipe import Numbers, Rules, Variant
from fewbits._kernels.arithmetic.scales import Scale, scale_from
from fewbits._kernels.arithmetic.vector import LANES, Vector, full
from fewbits._kernels.cpu.philox import no_recent_words
from fewbits._kernels.cpu.simd import Pointer, inlined, load, routine, scratch, spill
from fewbits._kernels.jobs import Packed


@inlined
def load_rules(variant: Variant, table: Pointer, tensor_scale: Vector, seed: Vector, first_block: Vector) -> Rules:
    numbers = Numbers(*(table.of(np.float64)[index] for index in range(len(Numbers._fields))))
    span = full(1, variant.span or numbers.span, np.int64)
    return Rules(variant, numbers, span, tensor_scale, seed, first_block, no_recent_words())


class Tile(NamedTuple):
    """A tile's scales in memory, where the loop over its blocks picks them up."""

    codes: Pointer
    values: Pointer
    factors: Pointer
    reciprocals: Pointer
    zero_points: Pointer


@inlined
def tile_of(rules: Rules, codes: Vector, zero_points: Vector) -> Tile:
    return Tile(*map(spill, (codes, *scale_from(rules, codes, zero_points))))


@inlined
def scale_of(tile: Tile, block: Vector) -> Scale:
    return Scale(tile.values[block], tile.factors[block], tile.reciprocals[block], tile.zero_points[block])


@inlined
def scale_code_of(tile: Tile, block: Vector) -> Vector:
    return tile.codes[block]


class Stored(NamedTuple):
    """Where scales and zero points are kept. Strides are in bytes, and 0 if all blocks share one."""

    scales: Pointer
    scale_stride: Vector
    zero_points: Pointer
    zero_point_stride: Vector

    def scale_at(self, rules: Rules, index: Vector) -> Pointer:
        return (self.scales + index * self.scale_stride).of(f"u{rules.variant.scale_type.bits // 8}")

    def write(self, rules: Rules, index: Vector, code: Vector, zero_point: Vector) -> None:
        place = self.scale_at(rules, index)
        place[0] = code.astype(place.dtype)
        if rules.variant.has_zero_points:
            self.zero_points[index * self.zero_point_stride] = zero_point.astype(np.uint8)


def places_of(packed: Packed, start: int = 0, step: int = 1) -> tuple[Any, ...]:
    """The fields of `Stored`, for block `start` and every `step`-th one after it."""
    _, scales, zero_points = packed
    if zero_points is None:
        zero_points = scales
    if len(scales) == 1:
        return scales, 0, zero_points, 0
    return scales[start:], scales.strides[0] * step, zero_points[start:], zero_points.strides[0] * step


@inlined
def stored_at(*fields: Any) -> Stored:
    return Stored(*fields)


@inlined
def write_scale(rules: Rules, tile: Tile, block: Vector, stored: Stored, index: Vector) -> None:
    stored.write(rules, index, tile.codes[block], tile.zero_points[block])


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

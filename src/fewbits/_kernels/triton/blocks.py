"""The kernel that quantizes and decodes. A program takes a tile: some blocks, one to a row, or part of a long one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fewbits._formats import Scheme
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.elements import decoded_codes, encoded, round_trip
from fewbits._kernels.arithmetic.floats import from_bits, narrowed, reach_bits, widened
from fewbits._kernels.arithmetic.recipe import Numbers, Rules, recipe_for
from fewbits._kernels.arithmetic.scale_search import (
    Best,
    Measures,
    candidates_for,
    final_codes,
    keep_better,
    nothing_tried,
    search_attempts,
    searched_values,
    squared_errors,
)
from fewbits._kernels.arithmetic.scales import Extent, Scale, codes_by_rule, scale_from
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, maximum, minimum, where
from fewbits._kernels.triton.comparing import store_tally
from fewbits._kernels.triton.launching import Kernel
from fewbits._kernels.triton.philox import TileNoise
from fewbits._kernels.triton.tiles import (
    Buffer,
    dealt,
    indices,
    interleaved,
    program,
    quotient,
    reduced,
    reshaped,
    shaped,
    side_by_side,
    weak,
)


class Tiling(NamedTuple):
    #: "scales", "encode", "decode", "round_trip", "measure", or "measure_carefully", which sets NaN aside.
    task: str
    scheme: Scheme
    dtype: str
    #: What "round_trip" stores.
    out_dtype: str
    rows: int
    width: int
    #: Whether a block is wider than a tile. Its scale is then chosen first, by the task "scales".
    is_long: bool
    #: Whether a row's last block is short.
    is_ragged: bool
    #: The bytes between one block's codes and the next's, where the scale is kept among them.
    gap: int
    #: How many neighbouring values one thread takes, or 0 to leave that to Triton. See `_Tile.by_thread`.
    run: int = 0


class _Stored(NamedTuple):
    codes: Any
    scales: Any
    zero_points: Any


@Kernel
def quantizing(tiling: Tiling, *arguments: Any) -> None:
    values, weights, codes, scales, zero_points, out, tensor_scale, extent, *words = arguments
    seed, first_block, *sizes, attempt = (full(1, 0, np.int64) if word is None else word for word in words)
    tile, stored = _Tile(tiling, *sizes), _Stored(codes, scales, zero_points)
    recipe = recipe_for(tiling.scheme, tiling.dtype, 1, weights is not None)
    variant = recipe.decoding if tiling.task == "decode" else recipe.variant
    numbers = Numbers(*(full(1, number, np.float64) for number in recipe.numbers.tolist()))
    multiplier = full(1, 1 if tensor_scale is None else tensor_scale.load(), np.float64)
    rules = Rules(
        variant,
        numbers._replace(shared_attempt=attempt.astype(np.float64)),
        tile.span,
        multiplier,
        seed,
        first_block,
        TileNoise(),
    )

    given = None if values is None or tiling.task == "scales" else tile.by_thread(values)
    with shaped(tiling.rows, 1):
        if tiling.task == "decode" or (tiling.is_long and tiling.task != "scales" and not variant.shares_scale):
            chosen = tile.read_scales(rules, stored)
        else:
            reach = (
                _shared_extent(rules, extent) if variant.shares_scale else _block_extents(rules, tile, values, given)
            )
            default = codes_by_rule(rules, reach, weak(tile.numbers))
            chosen = final_codes(
                rules, _search(rules, tile, values, weights, default, reach) if variant.searches else default, reach
            )
            if tiling.task in ("scales", "encode"):
                tile.write_scales(stored, *chosen)
        scale = Scale(*map(weak, scale_from(rules, *chosen)))

    with shaped(tiling.rows, tiling.width):
        index, exists = tile.places(tile.start)
        fourth = weak(tile.numbers * tile.span + tile.start + indices(1, tiling.width // 4, axis=1) * 4)
        if tiling.task == "decode":
            out.store(index, narrowed(tiling.dtype, decoded_codes(rules, tile.read_codes(codes), scale)), exists)
        elif given is None:
            return
        elif tiling.task == "encode":
            tile.write_codes(codes, encoded(rules, given, scale, fourth), scale.value == scale.value)
        elif tiling.task == "round_trip":
            out.store(
                index, narrowed(tiling.out_dtype, round_trip(rules, given, scale, fourth, tiling.out_dtype)), exists
            )
        else:
            decoded = round_trip(rules, given, scale, fourth, "float64")
            is_careful, is_full = tiling.task == "measure_carefully", tiling.scheme.format.block == tiling.width
            if is_careful or not variant.holds_zero:
                decoded = where(exists, decoded, 0.0)
            store_tally(
                out, given, decoded, tile.exists if is_full and not tiling.is_ragged else exists, is_careful=is_careful
            )


class _Tile:
    def __init__(self, tiling: Tiling, count: Vector, length: Vector, block: Vector) -> None:
        format, self.tiling = tiling.scheme.format, tiling
        self.block = full(1, format.block, np.int64) if isinstance(format.block, int) else block
        self.span, self.bits, self.group = (self.block + (LANES - 1)) & -LANES, format.element.bits, format._whole_bytes
        first, self.start = program(), full(1, 0, np.int64)
        if tiling.is_long and tiling.task != "scales":
            parts = quotient(self.span + (tiling.width - 1), full(1, tiling.width, np.int64))
            first = quotient(program(), parts)
            self.start = (program() - first * parts) * tiling.width
        self.count, self.length, self.first = count, length, first * tiling.rows
        self.numbers = indices(tiling.rows, 1) + self.first
        self.exists, self.record = self.numbers < count, (self.block * self.bits >> 3) + tiling.gap

    def places(self, start: Operand, width: int = 0) -> tuple[Vector, Vector]:
        """Return the indices of each block's values from `start` on, and a mask of those that exist."""
        return self._places(self.numbers, indices(1, width or self.tiling.width, axis=1) + start)

    def _places(self, numbers: Vector, columns: Vector) -> tuple[Vector, Vector]:
        origin, filled = numbers * self.block, self.block
        if self.tiling.is_ragged:
            in_row = quotient(self.length + self.block - 1, self.block)
            row = quotient(numbers, in_row)
            column = (numbers - row * in_row) * self.block
            origin, filled = row * self.length + column, minimum(self.length - column, self.block)
        return origin + columns, (numbers < self.count) & (columns < filled)

    def by_thread(self, buffer: Buffer) -> Vector:
        """The tile's values. Left to itself, Triton gives neighbouring threads 16 bytes each, and then every thread
        that has a part of a block works out its scale. Loading a run in several parts keeps it in one thread."""
        tiling, step = self.tiling, 16 // buffer.dtype.itemsize
        if tiling.run <= step:
            return self.floats(buffer, self.start, tiling.dtype)
        runs = tiling.width // tiling.run
        run = indices(tiling.rows * runs, 1)
        numbers, start = (run >> runs.bit_length() - 1) + self.first, (run & runs - 1) * tiling.run + self.start
        columns = [indices(1, step, axis=1) + part + start for part in range(0, tiling.run, step)]
        parts = [from_bits(tiling.dtype, buffer.load(*self._places(numbers, each)).bits) for each in columns]
        return reshaped(side_by_side(parts), tiling.rows, tiling.width)

    def floats(self, buffer: Buffer, start: Operand, dtype: str, width: int = 0) -> Vector:
        return from_bits(dtype, buffer.load(*self.places(start, width)).bits)

    def read_scales(self, rules: Rules, stored: _Stored) -> tuple[Vector, Vector]:
        index, word = self._scale_places(), f"u{rules.variant.scale_type.bits // 8}"
        zero_points = (
            stored.zero_points.load(index, self.exists) if rules.variant.has_zero_points else full(LANES, 0, np.uint8)
        )
        return stored.scales.load(index, self.exists).view(word).astype(np.int32), zero_points.astype(np.int32)

    def write_scales(self, stored: _Stored, codes: Vector, zero_points: Vector) -> None:
        is_shared = self.tiling.scheme.format.block == "tensor"
        index, mask = self._scale_places(), (self.numbers + self.start == 0) if is_shared else self.exists
        stored.scales.store(index, codes.astype(f"u{stored.scales.dtype.itemsize}"), mask)
        if stored.zero_points is not None:
            stored.zero_points.store(index, zero_points.astype(np.uint8), mask)

    def read_codes(self, buffer: Buffer) -> Vector:
        """Return the codes, each in the top bits of an int32."""
        word = full(LANES, 0, np.int32)
        for byte, place in enumerate(self._code_places()):
            word = word | buffer.load(*place).astype(np.int32) << 8 * byte
        return interleaved([word << 32 - self.bits * (each + 1) for each in range(self.group)])

    def write_codes(self, buffer: Buffer, codes: Vector, is_valid: Vector) -> None:
        """A block that is not valid gets zeros."""
        word = full(LANES, 0, np.int32)
        for each, code in enumerate(dealt(codes.astype(np.int32), self.group)):
            word = word | code << self.bits * each
        for byte, (index, mask) in enumerate(self._code_places()):
            buffer.store(index, where(is_valid, (word >> 8 * byte).astype(np.uint8), 0), mask)

    def _scale_places(self) -> Vector:
        return self.numbers * (
            0 if self.tiling.scheme.format.block == "tensor" else self.record if self.tiling.gap else 1
        )

    def _code_places(self) -> list[tuple[Vector, Vector]]:
        """For each byte of a group: the fewest codes that fill whole bytes."""
        size = self.group * self.bits // 8
        first = indices(1, self.tiling.width // self.group, axis=1) * size + (self.start * self.bits >> 3)
        mask = self.exists & (first < self.record - self.tiling.gap)
        return [(self.numbers * self.record + first + byte, mask) for byte in range(size)]


def _shared_extent(rules: Rules, extent: Buffer) -> Extent:
    return Extent(*(full(LANES, extent.load(side), widened(rules.variant.dtype)) for side in range(2)))


def _block_extents(rules: Rules, tile: _Tile, values: Buffer, given: Vector | None) -> Extent:
    variant, tiling = rules.variant, tile.tiling
    sides = (1, -1) if variant.has_zero_points or variant.has_signed_scales else (0,)
    if given is not None:
        peaks = [reach_bits(given.bits, side) for side in sides]
    else:
        with shaped(tiling.rows, tiling.width):
            highest = [Variable(full(LANES, 0, widened(variant.dtype)).bits) for _ in sides]
        with counting(0, tile.span, tiling.width) as start:
            bits = tile.floats(values, start, variant.dtype).bits
            for peak, side in zip(highest, sides, strict=True):
                peak.value = maximum(peak.value, reach_bits(bits, side))
        peaks = [peak.value for peak in highest]
    reaches = [maximum(reduced("max", peak, 1), 0).view(widened(variant.dtype)) for peak in peaks]
    return Extent(reaches[0], reaches[-1])


def _search(rules: Rules, tile: _Tile, values: Buffer, weights: Any, default: Vector, extent: Extent) -> Vector:
    rows = tile.tiling.rows
    best = [Variable(each) for each in nothing_tried(rules, default)]
    with counting(0, search_attempts(rules)) as attempt:
        candidates = candidates_for(rules, default, extent, attempt)
        with shaped(rows, LANES):
            partial = Variable(full(LANES, 0, np.float32))
        with counting(0, tile.span, LANES) as start:
            given = tile.floats(values, start, rules.variant.dtype, LANES)
            squared = squared_errors(rules, searched_values(rules, given), Measures(*map(weak, candidates.measures)))
            partial.value += (
                squared * tile.floats(weights, start, "float32", LANES) if rules.variant.weighted else squared
            )
        sums = partial.value
        for half in (8, 4, 2, 1):
            sums = reshaped(reduced("sum", reshaped(sums, rows, 2, half), 1), rows, half)
        best[0].value, best[1].value = keep_better(Best(best[0].value, best[1].value), candidates, sums, attempt)
    return best[0].value

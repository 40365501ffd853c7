"""Quantizing across blocks, one in each lane: for blocks that run down columns, or that are not whole vectors.

It reads the array where it lies. The kernels in `loops` would need a copy, turned or padded.
"""

from typing import Any, NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.elements import encoded
from fewbits._kernels.arithmetic.floats import reach_bits, widened
from fewbits._kernels.arithmetic.recipe import Recipe, Rules, Variant
from fewbits._kernels.arithmetic.scale_search import final_codes
from fewbits._kernels.arithmetic.scales import Extent, codes_by_rule, scale_from
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, maximum, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.floats import advance, load_floats
from fewbits._kernels.cpu.pieces import PIECE
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.scales import Stored, load_rules, places_of, stored_at
from fewbits._kernels.cpu.sideways import turned
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, spill, store, transposed
from fewbits._kernels.jobs import Job, Packed

_LONGEST_BLOCK = 128
#: Neighbouring columns in one task: enough for long reads, and few enough that their codes stay in the cache.
_COLUMNS = 256
#: Tiles side by side that are prefetched together, row by row. Where the rows lie a power of two apart, all the lines
#: of one tile compete for one set of the cache. On Zen 3, 8 did better than 4 or 16.
_STRIP = 8


class _Across(NamedTuple):
    variant: Variant
    block: int
    is_down_columns: bool


def quantize(job: Job, recipe: Recipe, packed: Packed) -> bool:
    """False, with nothing done, if the job is not of this kind."""
    values, variant, block = job.values, recipe.variant, recipe.block
    if job.scheme._is_random or variant.searches or variant.shares_scale or not values.dtype.isnative:
        return False
    if block > _LONGEST_BLOCK or 32 % variant.element_bits or block * variant.element_bits % 32:
        return False
    if values.size < PIECE // 8 or values.shape[-1] % block:
        return False
    if values.flags.c_contiguous and block != recipe.span:
        sheets, step = values.reshape(1, -1, block), 4 * PIECE // block
    elif values.ndim in (2, 3) and values.strides[-2] == values.itemsize and values.shape[-2] >= LANES:
        sheets, step = values if values.ndim == 3 else values[np.newaxis], _COLUMNS
    else:
        return False
    run = _quantize[_Across(variant, block, not values.flags.c_contiguous)]
    (_, lanes, length), codes = sheets.shape, packed.codes

    def encode(task: tuple[int, int]) -> None:
        sheet, start = task
        count = lanes - start if start + step + LANES > lanes else step
        first = (sheet * lanes + start) * (length // block)
        source = sheets[sheet, start:], sheets.strides[2]
        stored = codes[first:], codes.strides[0], *places_of(packed, first)
        run(recipe.numbers, job.tensor_scale, count, length // block, *source, *stored)

    pool.run(encode, [(sheet, start) for sheet in range(len(sheets)) for start in range(0, lanes - LANES + 1, step)])
    return True


@kernel
def _quantize(
    across: _Across,
    numbers: Pointer,
    tensor_scale: float,
    count: int,
    depth: int,
    source: Pointer,
    value_stride: int,
    codes: Pointer,
    code_stride: int,
    scales: Pointer,
    scale_stride: int,
    zero_points: Pointer,
    zero_point_stride: int,
) -> None:
    """Of `count` lines of `depth` blocks each, at least `LANES`. Strides are in bytes."""
    stored = stored_at(scales, scale_stride, zero_points, zero_point_stride)
    rules = _rules_of(across, numbers, tensor_scale)
    for level in range(depth):
        for start in range(0, count, LANES):
            # The last tile overlaps the one before it rather than being cut short.
            line = min(start, count - LANES)
            tile = _read_tile(across, source, value_stride, line, level, count)
            _encode_tile(across, rules, tile, codes, code_stride, stored, line * depth + level, depth)


@inlined
def _rules_of(across: _Across, numbers: Pointer, tensor_scale: Vector) -> Any:
    return load_rules(across.variant, numbers, tensor_scale, full(1, 0, np.int64), full(1, 0, np.int64))


@inlined
def _read_tile(
    across: _Across, source: Pointer, stride: Vector, line: Vector, level: Vector, count: Vector
) -> tuple[Any, ...]:
    """The tile's values on the stack, their extent, and runs of `_STRIP` vectors to prefetch: a start and a stride."""
    (variant, block, is_down_columns), dtype = across, across.variant.dtype
    values = Rows.on_stack(block, widened(dtype))
    sides = (1, -1) if variant.has_zero_points or variant.has_signed_scales else (0,)
    peaks = [Variable(full(LANES, 0, widened(dtype)).bits) for _ in sides]

    def keep(index: Operand, vector: Vector) -> None:
        values.write(index, vector)
        for peak, side in zip(peaks, sides, strict=True):
            peak.value = maximum(peak.value, reach_bits(vector.bits, side))

    if is_down_columns:
        top = advance(dtype, source + level * block * stride, line).of(np.uint8)
        with counting(0, block) as index:
            keep(index, load_floats(dtype, top + index * stride, 0))
        ahead = _share_of_next_strip(across, source, stride, line, level, count)
    else:
        first = advance(dtype, source, line * block)
        for place, vector in enumerate(turned(dtype, first, range(0, LANES * block, block), block)):
            keep(place, vector)
        ahead = first + 4096 // first.dtype.itemsize
        stride = full(1, _STRIP * LANES * first.dtype.itemsize, np.int64)
    reaches = [peak.value.view(widened(dtype)) for peak in peaks]
    return values.start, Extent(reaches[0], reaches[-1]), ahead, stride


def _share_of_next_strip(
    across: _Across, source: Pointer, stride: Vector, line: Vector, level: Vector, count: Vector
) -> Pointer:
    """Where the rows begin that the tile at `line` prefetches. The tiles of a strip take turns."""
    width = _STRIP * LANES
    following = (line & -width) + width
    is_last = following >= count
    turn = (line & width - 1) >> _log2(LANES)
    row = where(is_last, level + 1, level) * across.block + (turn * across.block >> _log2(_STRIP))
    # One vector further, since a strip that is not aligned ends in a cache line more.
    return advance(across.variant.dtype, source + row * stride, where(is_last, 0, following) + LANES)


def _prefetch(ahead: Pointer, stride: Vector, number: Vector) -> None:
    run = (ahead.of(np.uint8) + (number >> _log2(_STRIP)) * stride).of(ahead.dtype)
    (run + (number & _STRIP - 1) * LANES).prefetch(0)


def _log2(power: int) -> int:
    return power.bit_length() - 1


@inlined
def _encode_tile(
    across: _Across,
    rules: Rules,
    tile: tuple[Pointer, Extent, Pointer, Vector],
    codes: Pointer,
    code_stride: Vector,
    stored: Stored,
    first: Vector,
    depth: Vector,
) -> None:
    """The tile's blocks are number `first`, and every `depth`-th one after it."""
    values, extent, bits = Rows(tile[0]), tile[1], rules.variant.element_bits
    scale_codes, zero_points = final_codes(rules, codes_by_rule(rules, extent, first), extent)
    scale = scale_from(rules, scale_codes, zero_points)
    count = across.block * bits // 32
    codes_per_word = 32 // bits
    words = Rows.on_stack(count, np.uint32)
    with counting(0, count) as number:
        word = full(LANES, 0, np.uint32)
        for index in (number * codes_per_word + place for place in range(codes_per_word)):
            # Spread among the arithmetic, so that memory works meanwhile.
            _prefetch(tile[2], tile[3], index)
            # A code enters at the top, which drops the garbage above it.
            word = word >> bits | encoded(rules, values.read(index), scale, first, "uint32") << 32 - bits
        words.write(number, where(scale.value == scale.value, word, 0))
    # Each store may miss the cache, and holds up those behind it. So a block's words go out four at a time.
    together = 4 if count % 4 == 0 else 1
    for start in range(0, count, together):
        for row, vector in enumerate(transposed([words.read(start + each) for each in range(together)])):
            words.write(start + row, vector)
    scale_codes_at, zero_points_at = spill(scale_codes), spill(zero_points)
    with counting(0, LANES) as lane:
        block = first + lane * depth
        packed = (codes + block * code_stride).of(np.uint32)
        for start in range(0, count, together):
            holder = words.after(start + (lane & together - 1))
            store(packed, start, load(holder.start, lane & -together, together))
        stored.write(rules, block, scale_codes_at[lane], zero_points_at[lane])

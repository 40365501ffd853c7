"""Quantizing across blocks, one in each lane: for blocks that run down columns, or that are not whole vectors.

It reads the array where it lies. The kernels in `loops` would need a copy, turned or padded.
"""

import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.elements import encoded
from fewbits._kernels.arithmetic.floats import reach_bits, widened
from fewbits._kernels.arithmetic.recipe import Recipe, Rules, Variant
from fewbits._kernels.arithmetic.scale_search import final_codes
from fewbits._kernels.arithmetic.scales import Extent, codes_by_rule, scale_from
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.floats import advance, load_floats
from fewbits._kernels.cpu.pieces import PIECE
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.scales import Stored, load_rules, places_of, stored_at
from fewbits._kernels.cpu.sideways import turned
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, spill
from fewbits._kernels.jobs import Job, Packed

_LONGEST_BLOCK = 128
#: Neighbouring columns in one task: enough for long reads, and few enough that their codes stay in the cache.
_COLUMNS = 256
_PREFETCH_BYTES = 128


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
            tile = _read_tile(across, source, value_stride, line, level)
            _encode_tile(across, rules, tile, codes, code_stride, stored, line * depth + level, depth)


@inlined
def _rules_of(across: _Across, numbers: Pointer, tensor_scale: Vector) -> Any:
    return load_rules(across.variant, numbers, tensor_scale, full(1, 0, np.int64), full(1, 0, np.int64))


@inlined
def _read_tile(across: _Across, source: Pointer, stride: Vector, line: Vector, level: Vector) -> tuple[Any, ...]:
    """The tile's values on the stack, their extent, and where a later tile's vectors lie: the first, and a stride."""
    (variant, block, is_down_columns), dtype = across, across.variant.dtype
    if is_down_columns:
        rows = [advance(dtype, source + (level * block + index) * stride, line) for index in range(block)]
        vectors = [load_floats(dtype, row, 0) for row in rows]
        ahead = rows[0].of(np.uint8) + _PREFETCH_BYTES
    else:
        first = advance(dtype, source, line * block)
        vectors = turned(dtype, first, range(0, LANES * block, block), block)
        ahead, stride = first.of(np.uint8) + 4096, full(1, LANES * first.dtype.itemsize, np.int64)
    values = Rows.on_stack(block, widened(dtype))
    for index, vector in enumerate(vectors):
        values.write(index, vector)
    sides = (1, -1) if variant.has_zero_points or variant.has_signed_scales else (0,)
    peaks = [maximum(reduce(maximum, [reach_bits(each.bits, side) for each in vectors]), 0) for side in sides]
    return values.start, Extent(peaks[0].view(widened(dtype)), peaks[-1].view(widened(dtype))), ahead, stride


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
    scale, words = scale_from(rules, scale_codes, zero_points), Rows.on_stack(across.block * bits // 32, np.int32)
    with counting(0, across.block * bits // 32) as number:
        found = []
        for index in (number * (32 // bits) + place for place in range(32 // bits)):
            # Spread among the arithmetic, so that memory works meanwhile.
            (tile[2] + index * tile[3]).prefetch(0)
            found.append(encoded(rules, values.read(index), scale, first, "int32") & (1 << bits) - 1)
        word = reduce(operator.or_, [code << bits * place for place, code in enumerate(found)])
        words.write(number, where(scale.value == scale.value, word, 0))
    scale_codes_at, zero_points_at = spill(scale_codes), spill(zero_points)
    with counting(0, LANES) as lane:
        block = first + lane * depth
        packed = (codes + block * code_stride).of(np.int32)
        for place in range(across.block * bits // 32):
            packed[place] = words.start[place * LANES + lane]
        stored.write(rules, block, scale_codes_at[lane], zero_points_at[lane])

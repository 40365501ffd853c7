"""The CPU kernels that quantize, decode and measure. `pieces` gives them dense blocks, zero-padded to whole vectors.

They work a tile at a time: choose the scales of `LANES` blocks, then go over the blocks again in the first-level cache.
"""

import numpy as np

from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.recipe import Rules, Variant
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, maximum, where
from fewbits._kernels.cpu.elements import decode_elements, encode_elements, fake_quantize_elements
from fewbits._kernels.cpu.floats import load_floats, prefetch_floats
from fewbits._kernels.cpu.measuring import add_tile, tally_for
from fewbits._kernels.cpu.scale_search import choose_codes, choose_tile
from fewbits._kernels.cpu.scales import (
    Stored,
    load_rules,
    read_tile,
    scale_code_of,
    scale_of,
    stored_at,
    tile_of,
    write_scale,
)
from fewbits._kernels.cpu.simd import Pointer, fold, inlined, kernel, routine
from fewbits._kernels.cpu.tally import Tally, add_errors, add_range, empty_tally, fold_tally, store_tally
from fewbits._kernels.cpu.thresholds import has_thresholds, threshold_table

#: Places that `largest_finite` reads from at once. On Zen 3, four get 1.7 times as much from memory as one.
_STREAMS = 4


@kernel
def quantize(
    variant: Variant,
    numbers: Pointer,
    tensor_scale: float,
    seed: int,
    first_block: int,
    count: int,
    source: Pointer,
    weights: Pointer,
    codes: Pointer,
    code_stride: int,
    scales: Pointer,
    scale_stride: int,
    zero_points: Pointer,
    zero_point_stride: int,
) -> None:
    stored = stored_at(scales, scale_stride, zero_points, zero_point_stride)
    rules = load_rules(variant, numbers, tensor_scale, seed, first_block)
    _encode(rules, threshold_table(rules), count, source, weights, codes, code_stride, stored, 0)


@kernel
def quantize_rows(
    variant: Variant,
    numbers: Pointer,
    tensor_scale: float,
    rows: int,
    count: int,
    source: Pointer,
    row_stride: int,
    codes: Pointer,
    code_stride: int,
    scales: Pointer,
    scale_stride: int,
    zero_points: Pointer,
    zero_point_stride: int,
) -> None:
    """The first `count` blocks of each row, which has one more. It draws no random bits, and takes no weights."""
    stored = stored_at(scales, scale_stride, zero_points, zero_point_stride)
    rules = load_rules(variant, numbers, tensor_scale, 0, 0)
    thresholds = threshold_table(rules)
    for row in range(rows):
        values = _advance(source, row * row_stride)
        _encode(rules, thresholds, count, values, values, codes, code_stride, stored, row * (count + 1))


@routine
def _encode(
    rules: Rules,
    thresholds: Pointer,
    count: int,
    source: Pointer,
    weights: Pointer,
    codes: Pointer,
    stride: int,
    stored: Stored,
    to: int,
) -> None:
    """The results go to block `to` and those after it."""
    lead, latest = _lead(rules), _no_codes()
    for ahead in range(0, count + lead, LANES):
        earlier = latest
        if ahead < count:
            latest = choose_codes(rules, source, weights, ahead, min(LANES, count - ahead))
        first = ahead - lead
        if first < 0:
            continue
        scale_codes, zero_points = earlier if lead else latest
        tile = tile_of(rules, scale_codes, zero_points)
        for block in range(min(LANES, count - first)):
            write_scale(rules, tile, block, stored, to + first + block)
            scale, packed = scale_of(tile, block), _advance(codes, (to + first + block) * stride)
            scale_code = scale_code_of(tile, block)
            for offset in range(0, rules.span, LANES):
                index = (first + block) * rules.span + offset
                encode_elements(rules, source, index, scale, scale_code, thresholds, packed, offset)


@kernel
def dequantize(
    variant: Variant,
    numbers: Pointer,
    tensor_scale: float,
    count: int,
    codes: Pointer,
    code_stride: int,
    scales: Pointer,
    scale_stride: int,
    zero_points: Pointer,
    zero_point_stride: int,
    destination: Pointer,
) -> None:
    stored = stored_at(scales, scale_stride, zero_points, zero_point_stride)
    rules = load_rules(variant, numbers, tensor_scale, 0, 0)
    for first in range(0, count, LANES):
        blocks = min(LANES, count - first)
        tile = read_tile(rules, stored, first, blocks)
        for block in range(blocks):
            scale, packed = scale_of(tile, block), _advance(codes, (first + block) * code_stride)
            for offset in range(0, rules.span, LANES):
                decode_elements(rules, packed, offset, scale, destination, (first + block) * rules.span + offset)


@kernel
def fake_quantize(
    variant: Variant,
    numbers: Pointer,
    tensor_scale: float,
    seed: int,
    first_block: int,
    count: int,
    source: Pointer,
    weights: Pointer,
    destination: Pointer,
) -> None:
    rules = load_rules(variant, numbers, tensor_scale, seed, first_block)
    for first in range(0, count, LANES):
        blocks = min(LANES, count - first)
        tile = choose_tile(rules, source, weights, first, blocks)
        for block in range(blocks):
            scale = scale_of(tile, block)
            for offset in range(0, rules.span, LANES):
                fake_quantize_elements(rules, source, (first + block) * rules.span + offset, scale, destination)


@kernel
def measure(
    variant: Variant,
    numbers: Pointer,
    tensor_scale: float,
    seed: int,
    first_block: int,
    count: int,
    source: Pointer,
    weights: Pointer,
    results: Pointer,
) -> None:
    rules = load_rules(variant, numbers, tensor_scale, seed, first_block)
    tally = tally_for(rules)
    for first in range(0, count, LANES):
        blocks = min(LANES, count - first)
        tile = choose_tile(rules, source, weights, first, blocks)
        tally = add_tile(tally, rules, source, tile, first, blocks)
    store_tally(fold_tally(tally), results)


@kernel
def compare(dtypes: tuple[str, str], count: int, reference: Pointer, actual: Pointer, results: Pointer) -> None:
    """Takes any count: the tail goes one value at a time."""
    vectors = _tally_for_dtypes(dtypes)
    whole = count - count % LANES
    for index in range(0, whole, LANES):
        vectors = _add_stored(vectors, dtypes, reference, actual, index)
    scalars = fold_tally(vectors)
    for index in range(whole, count):
        scalars = _add_stored(scalars, dtypes, reference, actual, index)
    store_tally(scalars, results)


@kernel
def largest_finite(dtype: str, count: int, source: Pointer) -> float:
    peaks = _no_peaks(dtype)
    # Each stream takes a run of whole vectors. The last runs may overlap, which does a maximum no harm.
    run = (count + _STREAMS * LANES - 1) // (_STREAMS * LANES) * LANES
    for index in range(0, run, LANES):
        for stream in range(_STREAMS):
            peaks = _raise_peaks(peaks, dtype, source, min(stream * run, count - run) + index)
    return _highest(peaks, dtype)  # type: ignore[no-any-return]


@inlined
def _advance(pointer: Pointer, items: Vector) -> Pointer:
    return pointer + items


@inlined
def _lead(rules: Rules) -> Vector:
    """How many blocks ahead scales are chosen. nvfp4's tiles are so short that they would wait for their divisions."""
    is_short_tile = has_thresholds(rules.variant) and rules.variant.span == LANES
    return full(1, LANES if is_short_tile else 0, np.int64)


@inlined
def _no_codes() -> tuple[Vector, Vector]:
    return full(LANES, 0, np.int32), full(LANES, 0, np.int32)


@inlined
def _tally_for_dtypes(dtypes: tuple[str, str]) -> Tally:
    return empty_tally(dtypes[0])


@inlined
def _add_stored(tally: Tally, dtypes: tuple[str, str], reference: Pointer, actual: Pointer, index: Vector) -> Tally:
    lanes = 1 if tally.error_sum.lanes == 1 else LANES
    prefetch_floats(dtypes[0], reference, index)
    prefetch_floats(dtypes[1], actual, index)
    exact, other = load_floats(dtypes[0], reference, index, lanes), load_floats(dtypes[1], actual, index, lanes)
    return add_errors(add_range(tally, exact, where(exact == 0, 0.0, other)), exact, other)


@inlined
def _no_peaks(dtype: str) -> Vector:
    return full(LANES, 0, widened(dtype)).bits


@inlined
def _raise_peaks(peaks: Vector, dtype: str, source: Pointer, index: Vector) -> Vector:
    magnitudes = abs(load_floats(dtype, source, index))
    return maximum(peaks, where(magnitudes < np.inf, magnitudes, 0.0).bits)


@inlined
def _highest(peaks: Vector, dtype: str) -> Vector:
    return fold(peaks, maximum).view(widened(dtype)).astype(np.float64)

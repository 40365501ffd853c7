"""Between dense blocks of values and their records. A tile is `LANES` blocks, whose lines are worked on together."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.floats import saturate, saturate_finite, widened
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, maximum, minimum, multiply_add, where
from fewbits._kernels.cpu.affine.bit_streams import packed, unpacked
from fewbits._kernels.cpu.affine.lines import covering_line, line_in, shrinking_for, words_of
from fewbits._kernels.cpu.floats import load_floats, prefetch_floats, store_floats
from fewbits._kernels.cpu.ggml.levels import Line, nearest_integer
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, concat, fold_each, inlined, kernel, load, scratch, spill, store

#: Codes that are packed at a time. Every block has a multiple of these.
_RUN = 2 * LANES


class Coding(NamedTuple):
    format: Format
    dtype: str
    #: Whether a search has chosen the lines.
    has_lines: bool = False


@kernel
def encode(coding: Coding, count: int, values: Pointer, lines: Pointer, records: Pointer, stride: int) -> None:
    """`lines` has a word for each block, in whole tiles. `stride` is the bytes from one record to the next."""
    for first in range(0, count, LANES):
        _encode_tile(coding, first, min(LANES, count - first), values, lines, records, stride)


@kernel
def decode(coding: Coding, count: int, records: Pointer, stride: int, values: Pointer) -> None:
    for first in range(0, count, LANES):
        _decode_tile(coding, first, min(LANES, count - first), records, stride, values)


@kernel
def pack(bits: int, count: int, codes: Pointer, stream: Pointer) -> None:
    """Pack `count` codes, of whole blocks, that are given one to a byte."""
    for first in range(0, count, _RUN):
        _pack_run(bits, first, codes, stream)


@inlined
def _encode_tile(
    coding: Coding, first: Vector, blocks: Vector, values: Pointer, lines: Pointer, records: Pointer, stride: Vector
) -> None:
    format = coding.format
    length = int(format.block)
    lowest, highest = _extremes(coding, values, first, blocks)
    if coding.has_lines:
        line = line_in(format, load(lines.of(np.uint32), first, LANES))
    else:
        line = covering_line(format, lowest, highest)
    is_finite = highest < np.inf
    line = Line(where(is_finite, line.scale, np.nan), where(is_finite, line.offset, 0.0))

    words = spill(words_of(format, line))
    shrinking = shrinking_for(line)
    factors = spill(shrinking)
    shifts = spill(-line.offset * shrinking)
    divisors = spill(where(line.scale == 0, np.inf, line.scale * shrinking))

    with counting(0, blocks) as block:
        record = records + (first + block) * stride

        def codes_at(offset: int) -> Vector:
            index = (first + block) * length + offset
            prefetch_floats(coding.dtype, values, index)
            # The product is exact, so it does not matter whether this is fused.
            distance = multiply_add(_as_float32(coding.dtype, values, index), factors[block], shifts[block])
            return nearest_integer(distance / divisors[block], 0, format.element.max).astype(np.int32)

        for offset in range(0, length, _RUN):
            codes = concat(codes_at(offset), codes_at(offset + LANES)).astype(np.uint8)
            store(record, _bytes_of(format, offset), packed(codes, format.element.bits))
        (record + _bytes_of(format, length)).of(np.uint32)[0] = words[block]


def _extremes(coding: Coding, values: Pointer, first: Vector, blocks: Vector) -> tuple[Vector, Vector]:
    """Return each block's lowest and highest value. The highest is infinite if any value is not finite."""
    length = int(coding.format.block)
    lows = Rows.on_stack(LANES)
    highs = Rows.on_stack(LANES)
    with counting(0, LANES) as block:
        # A short tile repeats its last block.
        start = (first + minimum(block, blocks - 1)) * length
        vectors = [_as_float32(coding.dtype, values, start + offset) for offset in range(0, length, LANES)]
        zero_if_finite = vectors[0] * 0
        for vector in vectors[1:]:
            zero_if_finite = multiply_add(vector, 0, zero_if_finite)
        lows.write(block, reduce(minimum, vectors))
        highs.write(block, where(zero_if_finite == 0, reduce(maximum, vectors), np.inf))
    lowest = fold_each([lows.read(block) for block in range(LANES)], minimum)
    highest = fold_each([highs.read(block) for block in range(LANES)], maximum)
    # Adding zero makes both zeros one, so the bias does not depend on which came first.
    return lowest + 0.0, highest


@inlined
def _decode_tile(
    coding: Coding, first: Vector, blocks: Vector, records: Pointer, stride: Vector, values: Pointer
) -> None:
    format, dtype, _ = coding
    length = int(format.block)
    words = scratch(np.uint32, LANES)
    with counting(0, LANES) as block:
        record = records + (first + minimum(block, blocks - 1)) * stride
        words[block] = (record + _bytes_of(format, length)).of(np.uint32)[0]
    line = line_in(format, load(words, 0, LANES))
    shrinking = shrinking_for(line)
    scales = spill(line.scale * shrinking)
    biases = spill(line.offset * shrinking)
    factors = spill(1 / shrinking)

    with counting(0, blocks) as block:
        record = records + (first + block) * stride
        for offset in range(0, length, _RUN):
            stream = load(record, _bytes_of(format, offset), _bytes_of(format, _RUN))
            for number, codes in enumerate(unpacked(stream, format.element.bits).split(LANES)):
                # The product is exact, so this rounds once, fused or not.
                shrunk = multiply_add(codes.astype(np.int32).astype(np.float32), scales[block], biases[block])
                decoded = saturate("float32" if dtype == "float64" else dtype, shrunk * factors[block])
                index = (first + block) * length + offset + number * LANES
                prefetch_floats(dtype, values, index)
                store_floats(dtype, values, index, decoded.astype(widened(dtype)))


@inlined
def _pack_run(bits: int, first: Vector, codes: Pointer, stream: Pointer) -> None:
    store(stream, (first >> 3) * bits, packed(load(codes, first, _RUN), bits))


def _as_float32(dtype: str, values: Pointer, index: Operand) -> Vector:
    loaded = load_floats(dtype, values, index)
    return saturate_finite("float32", loaded).astype(np.float32) if dtype == "float64" else loaded


def _bytes_of(format: Format, codes: int) -> int:
    return codes * format.element.bits // 8

"""A tile turned on its side, with one lane for each block. Then no maximum or sum crosses lanes, nor does packing."""

import operator
from collections.abc import Sequence
from functools import reduce

from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.floats import from_bits
from fewbits._kernels.arithmetic.recipe import MOST_ATTEMPTS, Rules
from fewbits._kernels.arithmetic.scale_search import (
    Best,
    Candidates,
    Measures,
    candidates_for,
    keep_better,
    nothing_tried,
    search_attempts,
    squared_errors,
)
from fewbits._kernels.arithmetic.scales import Extent
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector
from fewbits._kernels.cpu.floats import advance
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, concat, fold, load, processor, transposed


def turned(dtype: str, source: Pointer, starts: Sequence[Operand], length: int) -> list[Vector]:
    """Vector j holds value j of the `LANES` blocks that begin at `starts`. `length` is a multiple of 4."""
    # Loads gather 16 bytes at a time, and shuffles within those are the quick ones.
    side, vectors = 8 if dtype.endswith("16") and not length % 8 else 4, []
    for offset in range(0, length, side):
        parts = [load(advance(dtype, source, start), offset, side) for start in starts]
        vectors += transposed([from_bits(dtype, _joined(parts[row::side]).bits) for row in range(side)])
    return vectors


def on_stack(vectors: Sequence[Vector]) -> Rows:
    rows = Rows.on_stack(len(vectors), vectors[0].dtype.type)
    for index, vector in enumerate(vectors):
        rows.write(index, vector)
    return rows


def searched(rules: Rules, values: Rows, weights: Rows | None, default: Vector, extent: Extent) -> Vector:
    """The best scale codes for blocks of the variant's span, whose values are given as `searched_values`."""
    # Only the dtypes of this one are used, so the compiler drops it.
    sample = candidates_for(rules, default, extent, search_attempts(rules))
    stored = [Rows.on_stack(MOST_ATTEMPTS, each.dtype.type) for each in (sample.codes, sample.units, *sample.measures)]
    # In a loop of their own, the candidates' long chains of divisions and conversions overlap.
    with counting(0, search_attempts(rules)) as attempt:
        codes, units, measures = candidates_for(rules, default, extent, attempt)
        for rows, each in zip(stored, (codes, units, *measures), strict=True):
            rows.write(attempt, each)
    best = [Variable(each) for each in nothing_tried(rules, default)]
    with counting(0, search_attempts(rules)) as attempt:
        codes, units, *numbers = (rows.read(attempt) for rows in stored)
        candidates = Candidates(codes, units, Measures(*numbers))
        # A register at a time, or its measures and partial sums would not fit in the others.
        lanes = min(LANES, processor().register_bytes // 4)
        parts = zip(*(each.split(lanes) for each in candidates.measures), strict=True)
        sums = [_summed(rules, values, weights, Measures(*part), number * lanes) for number, part in enumerate(parts)]
        kept = keep_better(Best(best[0].value, best[1].value), candidates, _joined(sums), attempt)
        best[0].value, best[1].value = kept
    return best[0].value


def _summed(rules: Rules, values: Rows, weights: Rows | None, measures: Measures, first_lane: int) -> Vector:
    """In the order of `scale_search`. Four terms go in step, since each is one long chain of instructions."""
    lanes, fourfold = measures.scale.lanes, Measures(*(_joined([each] * 4) for each in measures))

    def read(rows: Rows, first: int) -> Vector:
        return _joined([load(rows.start, (first + n) * LANES + first_lane, lanes) for n in range(0, LANES, 4)])

    def terms(first: int) -> Vector:
        squared = squared_errors(rules, read(values, first), fourfold)
        return squared if weights is None else squared * read(weights, first)

    def quarter(first: int) -> Vector:
        return fold(reduce(operator.add, map(terms, range(first, rules.variant.span, LANES))), operator.add, lanes)

    return (quarter(0) + quarter(2)) + (quarter(1) + quarter(3))


def _joined(parts: Sequence[Vector]) -> Vector:
    half = len(parts) // 2
    return concat(_joined(parts[:half]), _joined(parts[half:])) if half else parts[0]

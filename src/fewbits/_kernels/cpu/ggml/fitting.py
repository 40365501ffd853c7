"""Finding the line that gives one sub-block the least weighted squared error.

As in ggml, each try rounds the values with some scale, and then refits the line to those elements by least squares.
The fit is made to the rounding errors and not to the values, which keeps float32 exact enough when a few weights
are a million times the others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from fewbits._formats import BFLOAT16, Codebook, Format
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, constant, copysign, full, maximum, minimum, where
from fewbits._kernels.cpu.ggml.levels import (
    Line,
    Stored,
    element_range,
    inverse,
    nearest_element,
    nearest_level,
    stored_like,
)
from fewbits._kernels.cpu.ggml.numbers import sub_block_size
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import spill

Vectors = TypeVar("Vectors", Line, Stored)

#: How far past the end of the elements' range each try puts the extreme value, in steps. Past it, a value is clipped.
#: 21 tries give 0.4 to 1.8% less error than these 12, and take half as long again.
_SIGNED_TRIES = [(1, 0.25 * n) for n in range(-4, 5)] + [(-1, 0.35 * n) for n in range(-1, 2)]
_UNSIGNED_TRIES = [*product((-0.45, -0.15, 0.15, 0.45), (-0.6, -0.3, 0, 0.3, 0.6)), (0, 0)]
#: MLX's blocks are longer, so their extremes lie further out, and more is gained by clipping them.
_AFFINE_TRIES = [*product((0, 0.3, 0.6, 0.9), (0, 0.3, 0.6, 0.9))]
#: A factor on a least-squares fit's diagonal. If one value has nearly all the weight, the fit is close to singular, and
#: would follow rounding noise.
RIDGE = 1 + 2.0**-12


class Best(NamedTuple):
    """The vectors with the least loss so far, lane by lane."""

    least: Variable
    parts: list[Variable]

    @classmethod
    def starting_with(cls, first: Line | Stored) -> "Best":
        return cls(Variable(full(LANES, np.inf, np.float32)), [*map(Variable, first)])

    def offer(self, candidate: Line | Stored, loss: Vector) -> None:
        is_better = loss < self.least.value
        for variable, new in zip((self.least, *self.parts), (loss, *candidate), strict=True):
            variable.value = where(is_better, new, variable.value)

    def result(self, kind: type[Vectors]) -> Vectors:
        return kind(*(part.value for part in self.parts))


class SubBlock(NamedTuple):
    format: Format
    values: Rows
    weights: Rows

    def fitted(self) -> Line:
        """The best line, whether or not it can be stored."""
        format, (lowest, highest) = self.format, element_range(self.format)
        low, high = self.extremes()
        best = Best.starting_with(Line(*[full(LANES, 0, np.float32)] * 2))
        if format._is_unsigned:
            # A super-block's offsets share one sign.
            highest_offset = 0.0 if format.sub_scale_type else np.inf
            low = minimum(low, highest_offset)
            with each_of(_AFFINE_TRIES if format.has_biases else _UNSIGNED_TRIES) as (below, above):
                scale = (high - low) / (below + above + highest)
                best.offer(*self._refitted(Line(scale, minimum(low + scale * below, highest_offset))))
        else:
            # The longer side of the range is below zero. A scale's sign turns either side toward the extreme value.
            extreme, step = where(high > -low, high, low), 7.0 if isinstance(format.element, Codebook) else 1.0
            with each_of(_SIGNED_TRIES) as (side, beyond):
                scale = extreme / where(side > 0, lowest - beyond * step, highest + beyond * step)
                best.offer(*self._refitted(Line(scale, full(LANES, 0, np.float32))))
        for _ in range(2 if format._is_unsigned else 1):
            best.offer(*self._refitted(best.result(Line)))
        return best.result(Line)

    def error(self, line: Line) -> Vector:
        level = nearest_level(self.format, line)

        def terms(value: Vector, weight: Vector) -> list[Vector]:
            error = value - level(value)
            return [weight * error * error]

        return self.sums(terms, 1)[0]

    def extremes(self) -> tuple[Vector, Vector]:
        low, high = Variable(self.values.read(0)), Variable(self.values.read(0))
        with counting(1, sub_block_size(self.format)) as index:
            value = self.values.read(index)
            low.value, high.value = minimum(value, low.value), maximum(value, high.value)
        return low.value, high.value

    def _refitted(self, line: Line) -> tuple[Line, Vector]:
        """The least-squares line through the elements that `line` gives, and its error."""
        has_offset, factor = self.format._is_unsigned, inverse(line.scale)

        def terms(value: Vector, weight: Vector) -> list[Vector]:
            scaled = (value - line.offset if has_offset else value) * factor
            element = nearest_element(self.format, scaled)
            miss = scaled - element
            misses, elements = weight * miss, weight * element
            return [misses * miss, misses * element, elements * element, *[misses, elements, weight] * has_offset]

        squares, products, spread, *firsts = self.sums(terms, 6 if has_offset else 3)
        mean_miss = mean_element = full(LANES, 0, np.float32)
        if has_offset:
            mean_miss, mean_element = firsts[0] / firsts[2], firsts[1] / firsts[2]
            products, spread = products - mean_miss * firsts[1], spread * RIDGE - mean_element * firsts[1]
        slope = where(spread > 0, products / spread, 0.0)
        gain = slope * products + (mean_miss * firsts[0] if has_offset else 0.0)
        refitted = Line(line.scale * (1 + slope), line.offset + line.scale * (mean_miss - slope * mean_element))
        if has_offset and self.format.sub_scale_type:
            is_usable = refitted.offset <= 0
            refitted = Line(*(where(is_usable, new, old) for new, old in zip(refitted, line, strict=True)))
            gain = where(is_usable, gain, 0.0)
        return refitted, (squares - gain) * line.scale * line.scale

    def sums(self, terms: Callable[[Vector, Vector], list[Vector]], count: int) -> list[Vector]:
        sums = [Variable(full(LANES, 0, np.float32)) for _ in range(count)]
        with counting(0, sub_block_size(self.format)) as index:
            for total, term in zip(sums, terms(self.values.read(index), self.weights.read(index)), strict=True):
                total.value += term
        return [total.value for total in sums]


def offer_neighbours(
    format: Format, best: Best, wanted: Line, like: Stored, loss: Callable[[Line], Vector], reach: int
) -> None:
    """Offer the stored line nearest to `wanted`, and those up to `reach` steps from it."""
    lowest, highest = element_range(format)
    # A step moves the extreme element by a fraction of its spacing, and by no less than can be stored.
    least_step = 2.0**-7 if format.scale_type == BFLOAT16 else 2.0**-9
    step = abs(wanted.scale) * max(0.25 / (highest - lowest), least_step)
    shift = wanted.scale * 0.2
    if format.sub_scale_type:
        step, shift = maximum(step, abs(like.d)), maximum(shift, like.dmin)
    shifts = (0, -1, 1) if format._is_unsigned and reach else (0,)
    with each_of([*product(sorted(range(-reach, reach + 1), key=abs), shifts)]) as (steps, shifted):
        scale = stored_like(format, wanted._replace(scale=wanted.scale + copysign(step, wanted.scale) * steps), like)
        # The middle of the range stays where it was.
        offset = wanted.offset + (wanted.scale - scale.line.scale) * (highest / 2) + shift * shifted
        candidate = stored_like(format, Line(scale.line.scale, offset), like) if format._is_unsigned else scale
        best.offer(candidate, loss(candidate.line))


@contextmanager
def each_of(pairs: Sequence[tuple[float, float]]) -> Iterator[tuple[Vector, Vector]]:
    """Run the body for each pair of constants."""
    table = spill(constant([number for pair in pairs for number in pair], np.float32))
    with counting(0, 2 * len(pairs), 2) as index:
        yield full(LANES, table[index], np.float32), full(LANES, table[index + 1], np.float32)

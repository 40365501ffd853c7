"""Finding the scale that suits one sub-block, and rounding it under a given scale."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, copysign, full, maximum, minimum, sqrt, where
from fewbits._kernels.cpu.ggml.fitting import each_of
from fewbits._kernels.cpu.ggml.lattice.codes import OCTET, element_of
from fewbits._kernels.cpu.ggml.lattice.grid import Grid
from fewbits._kernels.cpu.ggml.lattice.nearest import nearest_codes
from fewbits._kernels.cpu.ggml.lattice.trials import BestCodes, each_shift
from fewbits._kernels.cpu.ggml.levels import inverse
from fewbits._kernels.cpu.ggml.numbers import sub_block_size
from fewbits._kernels.cpu.rows import Rows

#: The scales that a fit starts from, by a type's whole bits a value. Each is the values' root mean square, weighted (1)
#: or not (0), times a factor. Tuned on normal values, and on granite-4.0-350m under its imatrix.
_IQ1_STARTS = [(0, 0.9), (0, 1.25), (0, 1.75), (0, 2.5), (1, 1.25), (1, 1.75)]
_IQ2_STARTS = [(0, 0.32), (0, 0.36), (0, 0.41), (0, 0.47), (1, 0.36), (1, 0.43)]
_IQ3_STARTS = [(0, 0.16), (0, 0.175), (0, 0.19), (0, 0.205), (0, 0.225), (1, 0.155), (1, 0.185)]
_STARTS = {1: _IQ1_STARTS, 2: _IQ2_STARTS, 3: _IQ3_STARTS}


class Fit(NamedTuple):
    """Weighted sums of products over rounded values. A miss is a value less its element times the scale."""

    miss_miss: Vector
    miss_element: Vector
    element_element: Vector

    @property
    def step(self) -> Vector:
        """What least squares adds to the scale."""
        return self.miss_element * inverse(self.element_element)

    @property
    def refitted_error(self) -> Vector:
        return self.miss_miss - self.step * self.miss_element


class SubBlock(NamedTuple):
    format: Format
    grid: Grid
    values: Rows
    weights: Rows

    def fitted_scale(self) -> Vector:
        """A good scale, whether or not it can be stored.

        Values are rounded one by one here, as if the grid had every entry. That finds as good a scale, far sooner.
        """
        plain, weighted = self._root_mean_squares()
        least = Variable(full(LANES, np.inf, np.float32))
        best = Variable(full(LANES, 0, np.float32))
        with each_of(_STARTS[int(self.format.bits)]) as (is_weighted, factor):
            scale = where(is_weighted > 0, weighted, plain) * factor
            per_scale = inverse(scale)
            size = sub_block_size(self.format)
            fit = self._fit(0, size, scale, lambda _, value: self._nearest_element(value * per_scale))
            best.value = where(fit.refitted_error < least.value, scale + fit.step, best.value)
            least.value = minimum(fit.refitted_error, least.value)
        return maximum(best.value, 0.0)

    def round(self, scale: Vector, shift_flag: Vector, codes: Rows) -> Fit:
        """Write the codes of the nearest entries. `shift_flag` holds where the whole sub-block shares one."""
        lattice = self.grid.lattice
        per_scale = inverse(scale)
        zero = full(LANES, 0, np.float32)
        sums = [Variable(zero) for _ in Fit._fields]
        trial = Rows.on_stack(OCTET, np.int32)
        with counting(0, sub_block_size(self.format), OCTET) as first:
            scaled = [self.values.read(first + place) * per_scale for place in range(OCTET)]
            weights = [self.weights.read(first + place) for place in range(OCTET)]
            best = BestCodes.into(codes.after(first), OCTET, zero, zero)
            with each_shift(lattice, OCTET, shift_flag) as flag:
                for place, code in enumerate(nearest_codes(self.grid, scaled, weights, flag)):
                    trial.write(place, code)
                fit = self._fit(first, OCTET, scale, lambda place, _: element_of(lattice, trial.read(place)))
                best.offer(fit.miss_miss, trial, fit.miss_element, fit.element_element)
            for total, term in zip(sums, (best.least, *best.numbers), strict=True):
                total.value += term.value
        return Fit(*(total.value for total in sums))

    def _fit(
        self, first: Vector | int, count: int, scale: Vector, element_at: Callable[[Vector, Vector], Vector]
    ) -> Fit:
        """`element_at` takes a place, counted from `first`, and the value there."""
        sums = [Variable(full(LANES, 0, np.float32)) for _ in Fit._fields]
        with counting(0, count) as place:
            value = self.values.read(first + place)
            weight = self.weights.read(first + place)
            element = element_at(place, value)
            miss = value - element * scale
            terms = weight * miss * miss, weight * miss * element, weight * element * element
            for total, term in zip(sums, terms, strict=True):
                total.value += term
        return Fit(*(total.value for total in sums))

    def _nearest_element(self, scaled: Vector) -> Vector:
        lattice = self.grid.lattice
        magnitudes = sorted({abs(level + lattice.shift) for level in lattice.levels})
        nearest = full(LANES, magnitudes[0], np.float32)
        for lower, upper in pairwise(magnitudes):
            nearest = where(abs(scaled) > (lower + upper) / 2, upper, nearest)
        return copysign(nearest, scaled)

    def _root_mean_squares(self) -> tuple[Vector, Vector]:
        """Without the values' weights, and with them."""
        size = sub_block_size(self.format)
        plain, weighted, total_weight = (Variable(full(LANES, 0, np.float32)) for _ in range(3))
        with counting(0, size) as place:
            square = self.values.read(place) * self.values.read(place)
            plain.value += square
            weighted.value += square * self.weights.read(place)
            total_weight.value += self.weights.read(place)
        return sqrt(plain.value / size), sqrt(weighted.value / total_weight.value)

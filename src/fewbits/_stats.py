"""`ErrorStats`: SQNR, MSE and the other error metrics between two arrays, computed from sums that can be merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

#: A sum is a float until it leaves float64's range, and then an exact fraction.
Number = float | Fraction

#: visq's guard against a reference whose values are all alike.
_RANGE_GUARD = 1e-6
#: Above this, whatever underflowed in a sum of squares is too small to matter.
_SMALLEST_SAFE_SUM = 2.0**-900


class Sums(NamedTuple):
    """Sums and extremes over the pairs in which both values are finite."""

    reference_squares: Number = 0.0
    actual_squares: Number = 0.0
    products: Number = 0.0
    error_squares: Number = 0.0
    error_sum: Number = 0.0
    max_error: Number = 0.0
    lowest: float = math.inf
    highest: float = -math.inf

    def can_be_trusted(self, *, is_float64: bool) -> bool:
        """Whether a kernel's plain sums met no NaN or overflow, and lost nothing that matters to underflow."""
        squares = self.reference_squares, self.actual_squares, self.error_squares
        if not math.isfinite(sum(squares)):
            return False
        return not is_float64 or min(squares if self.max_error else squares[:2]) >= _SMALLEST_SAFE_SUM


_NO_SUMS = Sums()


class ErrorStats:
    """What `measure` and `compare` return. `a + b` pools the elements of both; `ErrorStats()` has none.

    A NaN on either side, or an infinity that the other side does not share, makes every error figure NaN.
    `finite` has the figures for the other values.
    """

    __slots__ = ("_count", "_nonfinite", "_nonzero", "_sums", "_unmatched", "_zeroed")

    def __init__(
        self,
        _count: int = 0,
        _nonfinite: int = 0,
        _unmatched: int = 0,
        _nonzero: int = 0,
        _zeroed: int = 0,
        _sums: Sums = _NO_SUMS,
        /,
    ) -> None:
        self._count, self._nonfinite, self._unmatched = _count, _nonfinite, _unmatched
        self._nonzero, self._zeroed, self._sums = _nonzero, _zeroed, _sums

    @property
    def count(self) -> int:
        """The number of values compared, finite or not."""
        return self._count

    @property
    def nonfinite(self) -> int:
        """The number of positions where either side is NaN or infinite."""
        return self._nonfinite

    @property
    def finite(self) -> ErrorStats:
        """The statistics of only the positions where both sides are finite."""
        return ErrorStats(self._count - self._nonfinite, 0, 0, self._nonzero, self._zeroed, self._sums)

    @property
    def exact(self) -> bool:
        """Whether the two sides are equal everywhere. NaN equals nothing."""
        return not self._unmatched and not self._sums.max_error

    @property
    def mse(self) -> float:
        """The mean squared error."""
        return self._figure(self._sums.error_squares / max(1, self._count - self._nonfinite))

    @property
    def tae(self) -> float:
        """The total absolute error."""
        return self._figure(self._sums.error_sum)

    @property
    def max_error(self) -> float:
        """The largest absolute error."""
        return self._figure(self._sums.max_error)

    @property
    def mpeir(self) -> float:
        """visq's peak error to interval ratio: `max_error` / (the reference's maximum - its minimum + 1e-6)."""
        sums = self._sums
        if not sums.max_error:
            return self._figure(0.0)
        if type(sums.max_error) is float and (interval := sums.highest - sums.lowest) < math.inf:
            return self._figure(sums.max_error / (interval + _RANGE_GUARD))
        exactly = Fraction(sums.highest) - Fraction(sums.lowest) + Fraction(_RANGE_GUARD)
        return self._figure(Fraction(sums.max_error) / exactly)

    @property
    def sqnr(self) -> float:
        """The signal to quantization noise ratio in dB: inf when exact, and -inf when only the reference is zero."""
        signal, noise = self._sums.reference_squares, self._sums.error_squares
        if not noise or not signal:
            return self._figure(-math.inf if noise else math.inf)
        if _are_ordinary(signal, noise):
            return self._figure(10 * math.log10(signal / noise))
        mantissa, exponent = _split(Fraction(signal) / Fraction(noise))
        return self._figure(10 * (math.log10(mantissa) + exponent * math.log10(2)))

    @property
    def cosine(self) -> float:
        """The cosine of the angle between the two sides: 1 when exact, and 0 when only one side is all zeros."""
        sums = self._sums
        if sums.max_error and _are_ordinary(sums.reference_squares, sums.actual_squares):
            cosine = float(sums.products) / math.sqrt(sums.reference_squares * sums.actual_squares)
            return self._figure(max(-1.0, min(1.0, cosine)))
        lengths = Fraction(sums.reference_squares) * Fraction(sums.actual_squares)
        if not sums.max_error or not lengths:
            return self._figure(0.0 if sums.max_error else 1.0)
        size = min(1.0, _square_root(Fraction(sums.products) ** 2 / lengths))
        return self._figure(-size if sums.products < 0 else size)

    @property
    def zeroed(self) -> float:
        """The share of the reference's finite, non-zero values that became zero."""
        return self._zeroed / self._nonzero if self._nonzero else 0.0

    def srmse(self, scale: float) -> float:
        """visq's scaled root mean squared error: the error in steps of `scale`."""
        if not 0 < scale < math.inf:
            raise ValueError(f"the scale must be positive and finite, not {scale}")
        if 1e-300 < (mse := self.mse) < math.inf:
            return math.sqrt(mse) / float(scale)
        mean_square = Fraction(self._sums.error_squares) / max(1, self._count - self._nonfinite)
        return self._figure(_square_root(mean_square / Fraction(float(scale)) ** 2))

    def __add__(self, other: ErrorStats) -> ErrorStats:
        return ErrorStats._merged((self, other)) if isinstance(other, ErrorStats) else NotImplemented

    def __radd__(self, other: int) -> ErrorStats:
        """Lets `sum` start from its 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        return self._parts == other._parts if isinstance(other, ErrorStats) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._parts)

    def __reduce__(self) -> tuple[type[ErrorStats], tuple[int, int, int, int, int, Sums]]:
        return ErrorStats, self._parts

    def __repr__(self) -> str:
        figures = (f"{name}={getattr(self, name):.6g}" for name in ("sqnr", "mse", "max_error", "cosine", "zeroed"))
        return f"ErrorStats(count={self.count}, nonfinite={self.nonfinite}, {', '.join(figures)})"

    @staticmethod
    def _merged(parts: Sequence[ErrorStats]) -> ErrorStats:
        if len(parts) < 2:
            return parts[0] if parts else ErrorStats()
        count, nonfinite, unmatched, nonzero, zeroed, sums = zip(*(part._parts for part in parts), strict=True)
        *totals, max_error, lowest, highest = zip(*sums, strict=True)
        merged = Sums._make([*map(_total, totals), max(max_error), min(lowest), max(highest)])
        return ErrorStats(sum(count), sum(nonfinite), sum(unmatched), sum(nonzero), sum(zeroed), merged)

    @property
    def _parts(self) -> tuple[int, int, int, int, int, Sums]:
        return self._count, self._nonfinite, self._unmatched, self._nonzero, self._zeroed, self._sums

    def _figure(self, value: Number) -> float:
        try:
            return math.nan if self._unmatched else float(value)
        except OverflowError:
            return math.inf


def _are_ordinary(first: Number, second: Number) -> bool:
    """Whether float64 can hold their product and their quotient."""
    return 1e-150 < first < 1e150 and 1e-150 < second < 1e150


def _total(terms: Sequence[Number]) -> Number:
    if Fraction not in map(type, terms):
        try:
            return math.fsum(terms)
        except OverflowError:
            pass
    return sum((Fraction(term) for term in terms), Fraction())


def _split(value: Fraction) -> tuple[float, int]:
    """(m, e) with value = m * 2^e and e even. Unless the value is far from 1, e is 0."""
    exponent = int((value.numerator.bit_length() - value.denominator.bit_length()) / 512) * 512
    return float(value / Fraction(2) ** exponent), exponent


def _square_root(value: Fraction) -> float:
    mantissa, exponent = _split(value)
    try:
        return math.ldexp(math.sqrt(mantissa), exponent // 2)
    except OverflowError:
        return math.inf

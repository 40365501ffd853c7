"""Error statistics on a GPU. Each program writes its sums in float64, and the host reads their total."""

from typing import Any

import numpy as np
import torch

from fewbits._arrays import FLOATS, as_array, dtype_name
from fewbits._kernels import cpu
from fewbits._kernels.arithmetic.floats import from_bits
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, where
from fewbits._kernels.triton.launching import Kernel, programs_for, tile_size
from fewbits._kernels.triton.tiles import Buffer, flat_tile, program, reduced
from fewbits._stats import ErrorStats, Sums

_TILE = 1024
#: A tally has this many sums and counts, and then three maxima.
_ADDED, _FIGURES = 9, 12


def compare(reference: Any, actual: Any) -> ErrorStats:
    """Both tensors are dense."""
    dtypes, size, count = (dtype_name(reference.dtype), dtype_name(actual.dtype)), tile_size(_TILE), reference.numel()
    tallies = room_for_tallies(reference, programs_for(count, size))

    def tally(is_careful: bool) -> ErrorStats | None:
        _compare((dtypes, size, is_careful), len(tallies), reference, actual, count, tallies, warps=1)
        return trusted_stats(tallies, count, is_float64="float64" in dtypes)

    stats = tally(False) or tally(True)
    may_round = not {"int64", "uint64"}.isdisjoint(dtypes)
    if stats and not (may_round and max(stats._sums.reference_squares, stats._sums.actual_squares) >= 2.0**106):
        return stats
    return compare_on_host(reference, actual)


def compare_on_host(reference: Any, actual: Any) -> ErrorStats:
    """Compare on the CPU: for values whose squares float64 cannot hold, and integers that it would round."""
    return cpu.compare(as_array(reference.cpu(), "reference"), as_array(actual.cpu(), "actual"))


def room_for_tallies(like: Any, programs: int) -> Any:
    return like.new_empty((programs, _FIGURES), dtype=torch.float64)


def trusted_stats(tallies: Any, count: int, *, is_float64: bool) -> ErrorStats | None:
    if not count:
        return ErrorStats()
    figures = torch.cat([tallies[:, :_ADDED].sum(0), tallies[:, _ADDED:].amax(0)]).tolist()
    nonfinite, unmatched, nonzero, zeroed, *totals, depth, highest = figures
    sums = Sums._make([*totals, -depth, highest])
    if not sums.can_be_trusted(is_float64=is_float64):
        return None
    return ErrorStats(count, int(nonfinite), int(unmatched), int(nonzero), int(zeroed), sums)


def store_tally(tallies: Buffer, reference: Vector, actual: Vector, exists: Vector, *, is_careful: bool) -> None:
    """Both are zero where they do not exist. Unless it `is_careful`, NaN or an infinity spoils the sums."""
    reference = reference if reference.dtype.kind == "f" else reference.astype(np.float64)
    actual, spoiled = actual.astype(np.float64), [full(1, 0, np.int32)] * 2
    if is_careful:
        is_finite = (abs(reference) < np.inf) & (abs(actual) < np.inf)
        is_unmatched = ~is_finite & (reference.astype(np.float64) != actual)
        spoiled = [reduced("sum", (exists & kind).astype(np.int32)) for kind in (~is_finite, is_unmatched)]
        reference, actual, exists = where(is_finite, reference, 0.0), where(is_finite, actual, 0.0), exists & is_finite
    exact = reference.astype(np.float64)
    error, is_nonzero = abs(exact - actual), reference != 0
    # A tile has fewer than 2^15 values, so one sum holds both counts.
    counts = reduced("sum", where(is_nonzero, where(actual == 0, full(LANES, 0x10001, np.int32), 1), 0))
    # Masking whole rows, where that is enough, takes far fewer instructions.
    is_by_row = exists.value.shape != reference.value.shape
    sides = [reduced("max", side, 1) if is_by_row else side for side in (-reference, reference)]
    figures = [
        *spoiled,
        counts & 0xFFFF,
        counts >> 16,
        *(reduced("sum", term) for term in (exact * exact, actual * actual, exact * actual, error * error, error)),
        reduced("max", error),
        *(reduced("max", where(exists, side, -np.inf)) for side in sides),
    ]
    for index, figure in enumerate(figures):
        tallies.store(program() * _FIGURES + index, figure.astype(np.float64))


def numbers_from(dtype: str, stored: Vector) -> Vector:
    """The floats or integers that a buffer's items stand for."""
    return from_bits(dtype, stored.bits) if dtype in FLOATS else stored.view("uint8" if dtype == "bool" else dtype)


@Kernel
def _compare(
    variant: tuple[tuple[str, str], int, bool], reference: Buffer, actual: Buffer, count: Vector, tallies: Buffer
) -> None:
    (first, second), size, is_careful = variant
    index, exists = flat_tile(size, count)
    store_tally(
        tallies,
        numbers_from(first, reference.load(index, exists)),
        numbers_from(second, actual.load(index, exists)),
        exists,
        is_careful=is_careful,
    )

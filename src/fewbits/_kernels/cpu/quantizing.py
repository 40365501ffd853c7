"""Quantizing, decoding and measuring on the CPU, by feeding pieces of an array to the kernels on the thread pool.

Values come with their blocked axis last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, memory_order
from fewbits._formats import Scheme
from fewbits._kernels.arithmetic.recipe import Numbers, Recipe, recipe_for
from fewbits._kernels.arithmetic.vector import LANES
from fewbits._kernels.cpu import across, comparing, loops, pool
from fewbits._kernels.cpu.affine import quantizing as affine
from fewbits._kernels.cpu.ggml import quantizing as ggml
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece, fits_one_call
from fewbits._kernels.cpu.scales import places_of
from fewbits._kernels.jobs import Job, Packed, Shared
from fewbits._stats import ErrorStats, Number

#: Where nothing is summed, pieces can be larger and so fewer.
_LARGE_PIECE = 4 * PIECE


class _Source:
    """A job cut into blocks."""

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self.job, self.recipe = job, recipe
        self.blocks = Blocks(job.values, recipe.block, recipe.span)
        self.weights = None if job.importance is None else Blocks(job.importance, recipe.block, recipe.span)

    def arguments(self, piece: Piece) -> tuple[Any, ...]:
        """What every quantizing kernel takes first."""
        values = self.blocks.read(piece)
        weights = values if self.weights is None else self.weights.read(piece)
        start, stop, _ = piece
        return (
            self.recipe.numbers,
            self.job.tensor_scale,
            self.job.seed,
            self.job.first_block + start,
            stop - start,
            values,
            weights,
        )


def _begin(job: Job) -> tuple[Recipe, tuple[Any, ...] | None]:
    """The job's recipe and, if one call can do it all, that call's first arguments."""
    values, dtype, scheme, importance, tensor_scale, seed, first_block, shared = job
    recipe = recipe_for(scheme, dtype, values.shape[-1], importance is not None)
    if recipe.variant.shares_scale and values.size:
        numbers = Numbers(*recipe.numbers.tolist())._replace(**(shared or shared_scale(lambda: [job]))._asdict())
        recipe = recipe._replace(numbers=np.array(numbers))
    if importance is None and fits_one_call(values, recipe.block, recipe.span):
        return recipe, (recipe.numbers, tensor_scale, seed, first_block, values.size // recipe.span, values, values)
    return recipe, None


def shared_scale(slabs: Callable[[], Iterable[Job]]) -> Shared:
    extents = []
    for job in slabs():
        extents.append(comparing.compare(Array(job.values, job.dtype), Array(job.values, job.dtype)))
    stats = ErrorStats._merged(extents)
    if stats.nonfinite:
        return Shared(math.nan, math.nan)
    reach = max(0.0, stats._sums.highest), max(0.0, -stats._sums.lowest)
    if job.scheme.scale != "search":
        return Shared(*reach)

    def error(shared: Shared) -> Number:
        jobs = (job._replace(shared=shared) for job in slabs())
        return ErrorStats._merged([_weighted_error(_Source(job, _begin(job)[0])) for job in jobs])._sums.error_squares

    numbers = Numbers(*recipe_for(job.scheme, job.dtype, job.values.shape[-1]).numbers.tolist())
    return min(
        (Shared(*reach, attempt) for attempt in range(int(numbers.search_to - numbers.search_from) + 1)), key=error
    )


def _weighted_error(source: _Source) -> ErrorStats:
    def error_in(piece: Piece) -> ErrorStats:
        arguments, part = source.arguments(piece), source.blocks.part(piece)
        if source.weights is None:
            return _tally(source.recipe, arguments, part)
        roots = np.sqrt(source.weights.part(piece), dtype=np.float64).reshape(part.shape) * 2.0**-20
        error = (Array(part, source.job.dtype).widened() - _decoded(source.recipe, arguments, part)) * roots
        return comparing.careful_stats(error, np.zeros_like(error))

    return ErrorStats._merged(pool.run(error_in, source.blocks.pieces(source.weights)))


def quantize(job: Job, packed: Packed) -> None:
    if job.scheme.format.has_biases:
        return affine.quantize(job, packed.codes)
    if job.scheme.format._is_ggml:
        return ggml.quantize(job, packed.codes)
    (recipe, whole), codes = _begin(job), packed.codes
    if whole:
        loops.quantize[recipe.variant](*whole, codes, codes.strides[0], *places_of(packed))
        return
    if across.quantize(job, recipe, packed) or _quantize_long_rows(job, recipe, packed):
        return
    source, kernel = _Source(job, recipe), loops.quantize[recipe.variant]

    def encode(piece: Piece) -> None:
        start, stop, _ = piece
        room = codes[start:stop] if recipe.block == recipe.span else _padded_codes(recipe, stop - start)
        kernel(*source.arguments(piece), room, room.strides[0], *places_of(packed, start))
        if recipe.block != recipe.span:
            codes[start:stop] = room[:, : codes.shape[1]]

    pool.run(encode, source.blocks.pieces(source.weights, size=_LARGE_PIECE))


def _quantize_long_rows(job: Job, recipe: Recipe, packed: Packed) -> bool:
    """Where each row ends in a short block, only those are copied. False, with nothing done, for any other job."""
    values, block, codes = job.values, recipe.block, packed.codes
    whole, rest = divmod(length := values.shape[-1], block)
    is_plain = block == recipe.span and job.importance is None and not job.scheme._is_random
    if not (is_plain and rest and whole >= 2 * LANES and values.flags.c_contiguous and values.dtype.isnative):
        return False
    rows, step, begin = values.reshape(-1, length), max(1, _LARGE_PIECE // length), (recipe.numbers, job.tensor_scale)
    if step == 1:  # Threads could not share a row.
        return False

    def encode(start: int) -> None:
        part, first = rows[start : start + step], start * (whole + 1)
        stored = codes[first:], codes.strides[0], *places_of(packed, first)
        loops.quantize_rows[recipe.variant](*begin, len(part), whole, part, part.strides[0], *stored)
        ends = np.zeros((len(part), block), part.dtype)
        ends[:, :rest] = part[:, -rest:]
        stored = codes[first + whole :], codes.strides[0] * (whole + 1), *places_of(packed, first + whole, whole + 1)
        loops.quantize[recipe.variant](*begin, 0, 0, len(part), ends, ends, *stored)

    pool.run(encode, range(0, len(rows), step))
    return True


def dequantize(packed: Packed, scheme: Scheme, tensor_scale: float, out: NDArray[Any], dtype: str) -> None:
    if scheme.format.has_biases:
        return affine.dequantize(packed.codes, scheme.format, out, dtype)
    if scheme.format._is_ggml:
        return ggml.dequantize(packed.codes, scheme.format, out, dtype)
    recipe, codes = recipe_for(scheme, dtype, out.shape[-1]), packed.codes
    kernel = loops.dequantize[recipe.decoding]
    if fits_one_call(out, recipe.block, recipe.span):
        kernel(recipe.numbers, tensor_scale, len(codes), codes, codes.strides[0], *places_of(packed), out)
        return
    blocks = Blocks(out, recipe.block, recipe.span)

    def decode(piece: Piece) -> None:
        start, stop, _ = piece
        ours, room = codes[start:stop], blocks.room(piece)
        if recipe.block != recipe.span:
            ours = _padded_codes(recipe, stop - start)
            ours[:, : codes.shape[1]] = codes[start:stop]
        stored = ours, ours.strides[0], *places_of(packed, start)
        kernel(recipe.numbers, tensor_scale, stop - start, *stored, room)
        blocks.write(piece, room)

    pool.run(decode, blocks.pieces(size=_LARGE_PIECE))


def fake_quantize(job: Job, out: NDArray[Any]) -> None:
    if job.scheme.format.has_biases:
        return affine.fake_quantize(job, out)
    if job.scheme.format._is_ggml:
        return ggml.fake_quantize(job, out)
    recipe, whole = _begin(job)
    kernel = loops.fake_quantize[recipe.variant]
    if whole and fits_one_call(out, recipe.block, recipe.span):
        kernel(*whole, out)
        return
    source, results = _Source(job, recipe), Blocks(out, recipe.block, recipe.span)

    def round_trip(piece: Piece) -> None:
        room = results.room(piece)
        kernel(*source.arguments(piece), room)
        results.write(piece, room)

    pool.run(round_trip, source.blocks.pieces(source.weights, results, size=_LARGE_PIECE))


def measure(job: Job) -> ErrorStats:
    if job.scheme.format.has_biases:
        return affine.measure(job)
    if job.scheme.format._is_ggml:
        return ggml.measure(job)
    recipe, whole = _begin(job)
    return _tally(recipe, whole, job.values) if whole else _measure_all([_Source(job, recipe)])[0]


def measure_together(jobs: Sequence[Job]) -> list[ErrorStats]:
    """`measure` for each job, in one run of the pool: waking threads for each would cost as much as a small job."""
    others = iter(_measure_all([_Source(job, _begin(job)[0]) for job in jobs if not job.scheme.format._has_records]))
    return [measure(job) if job.scheme.format._has_records else next(others) for job in jobs]


def _measure_all(sources: list[_Source]) -> list[ErrorStats]:
    tasks = [(source, piece) for source in sources for piece in source.blocks.pieces(source.weights)]

    def tally(task: tuple[_Source, Piece]) -> ErrorStats:
        source, piece = task
        return _tally(source.recipe, source.arguments(piece), source.blocks.part(piece))

    parts: dict[_Source, list[ErrorStats]] = {source: [] for source in sources}
    for (source, _), stats in zip(tasks, pool.run(tally, tasks), strict=True):
        parts[source].append(stats)
    return [ErrorStats._merged(stats) for stats in parts.values()]


def _tally(recipe: Recipe, arguments: tuple[Any, ...], part: NDArray[Any]) -> ErrorStats:
    figures, dtype = comparing.room_for_tally(), recipe.variant.dtype
    loops.measure[recipe.variant](*arguments, figures)
    padding = arguments[4] * recipe.span - part.size
    stats = comparing.trusted_stats(figures, part.size, padding, is_float64=dtype == "float64")
    if padding and not recipe.variant.holds_zero:
        stats = None
    return stats or comparing.careful_stats(Array(part, dtype).widened(), _decoded(recipe, arguments, part))


def largest_finite(values: NDArray[Any], dtype: str) -> float:
    """The largest magnitude among the finite values, or 0."""
    kernel = loops.largest_finite[dtype]
    if fits_one_call(values, LANES, LANES):
        return float(kernel(values.size, values))
    # Order does not matter here, so a transposed array need not be gathered.
    blocks = Blocks(values.transpose(memory_order(values)), LANES, LANES)
    # Backward, so that the pass that follows finds its first pieces still in the cache.
    pieces = blocks.pieces(size=_LARGE_PIECE)[::-1]
    peaks = pool.run(lambda piece: kernel((piece.stop - piece.start) * LANES, blocks.read(piece)), pieces)
    return float(max(peaks, default=0.0))


def _padded_codes(recipe: Recipe, count: int) -> NDArray[np.uint8]:
    return np.zeros((count, recipe.span * recipe.variant.element_bits // 8), np.uint8)


def _decoded(recipe: Recipe, arguments: tuple[Any, ...], part: NDArray[Any]) -> NDArray[np.float64]:
    """One piece's decoded values, in the shape of `part`."""
    numbers, tensor_scale, _, _, count, _, _ = arguments
    codes = _padded_codes(recipe, count)
    stored = (codes, codes.strides[0], *places_of(Packed(codes, np.empty(count, np.uint32), np.empty(count, np.uint8))))
    loops.quantize[recipe.variant](*arguments, *stored)
    padded, decoded = np.empty(count * recipe.span), np.empty(part.shape)
    loops.dequantize[recipe.decoding._replace(dtype="float64")](numbers, tensor_scale, count, *stored, padded)
    if count:
        Blocks(decoded, recipe.block, recipe.span).unpad(padded, decoded)
    return decoded

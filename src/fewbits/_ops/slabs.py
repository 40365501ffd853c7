"""Quantizing and measuring a large array one slab (a run of rows) at a time, with the same results as on the whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, as_floats_or_widened, is_tensor
from fewbits._formats import TILED, Scheme
from fewbits._kernels import cpu
from fewbits._kernels.jobs import Shared
from fewbits._ops.backends import CPU, Backend, backend_on, checked_device, rounds_on
from fewbits._ops.jobs import checked_job
from fewbits._ops.options import axis_last, tensor_scale_for
from fewbits._ops.quantized import Quantized, layout_of, matrix_from
from fewbits._ops.statistics import compare
from fewbits._ops.tiles import for_tiles_as_rows, quantize_tiles, tiles_as_rows
from fewbits._stats import ErrorStats

Result = TypeVar("Result")


class Slabs(NamedTuple):
    read: Callable[[int, int], Array]
    #: Each slab's first row, and the one after its last.
    bounds: Sequence[tuple[int, int]]

    def each(self, work: Callable[[Array, int], Result]) -> list[Result]:
        """Call `work(slab, its first row)` for each slab, on the thread pool."""
        return cpu.run_large(lambda bounds: work(self.read(*bounds), bounds[0]), self.bounds)

    def extent(self) -> ErrorStats:
        """Compare the array with itself, which finds its range and its non-finite values."""
        return ErrorStats._merged(self.each(lambda slab, _: compare(slab, slab)))


class Importance(NamedTuple):
    """What an error in each column of a matrix counts for. In a stack of experts' matrices, each has its own."""

    #: [experts, columns], with one row for a plain matrix.
    by_column: NDArray[np.float32]
    rows_per_expert: int

    def of_rows(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        """An array that broadcasts to these rows of the matrix."""
        return self.by_column if len(self.by_column) == 1 else self.by_column[rows // self.rows_per_expert]

    def of_slab(self, slab: Array, start: int) -> NDArray[np.float32]:
        return self.of_rows(np.arange(start, start + len(slab.data)))


def rows_together(schemes: Sequence[Scheme], axis: int) -> int | None:
    """Return what a slab's number of rows must be a multiple of, or None if the array must stay whole."""
    if axis:
        return 1
    # Random bits are numbered along the blocked axis, which slabs would cut.
    if any(scheme.format.block == "row" or scheme._is_random for scheme in schemes):
        return None
    return math.lcm(*(scheme.format._block_in(1) for scheme in schemes))


def measure_slabs(
    slabs: Slabs,
    schemes: Sequence[Scheme],
    axis: int,
    seed: int,
    device: str | None,
    importance: Importance | None = None,
) -> list[ErrorStats]:
    """`importance` guides those schemes that search for their scales."""
    backend = _backend_named(device, *schemes)
    floats = slabs._replace(read=lambda start, stop: as_floats_or_widened(slabs.read(start, stop)))
    if len(slabs.bounds) == 1:
        whole = floats.read(*slabs.bounds[0])
        return backend.measure_together([_job(CPU, whole, 0, each, axis, None, seed, importance) for each in schemes])
    needs_largest = any(scheme.format.has_tensor_scale for scheme in schemes)
    largest = max(floats.each(_largest_finite)) if needs_largest else 0.0
    scales = [tensor_scale_for(largest, s.format) if s.format.has_tensor_scale else None for s in schemes]

    def job(index: int, slab: Array, start: int) -> cpu.Job:
        return _job(CPU, slab, start, schemes[index], axis, scales[index], seed, importance)

    def jobs(index: int) -> Callable[[], Iterator[cpu.Job]]:
        return lambda: (job(index, floats.read(*bounds), bounds[0]) for bounds in floats.bounds)

    shared = [cpu.shared_scale(jobs(i)) if s.format.block == "tensor" else None for i, s in enumerate(schemes)]

    def measure(slab: Array, start: int) -> list[ErrorStats]:
        return backend.measure_together([job(i, slab, start)._replace(shared=each) for i, each in enumerate(shared)])

    return [ErrorStats._merged(parts) for parts in zip(*floats.each(measure), strict=True)]


def measure_tiles(slabs: Slabs, scheme: Scheme, device: str | None) -> ErrorStats:
    """Slabs of a matrix must be whole tiles high."""
    by_row, backend = for_tiles_as_rows(scheme), _backend_named(device, scheme)

    def measure(slab: Array, _: int) -> list[ErrorStats]:
        parts = tiles_as_rows(as_floats_or_widened(slab))
        return [backend.measure_together([_job(CPU, rows, 0, by_row, 1, None, 0, None)])[0] for rows in parts]

    return ErrorStats._merged([stats for parts in slabs.each(measure) for stats in parts])


def quantize_slab(
    slab: Array,
    start: int,
    scheme: Scheme,
    tensor_scale: float | None,
    seed: int,
    device: str | None,
    importance: Importance | None = None,
    largest: float | None = None,
) -> Quantized:
    """Quantize a slab that begins at row `start` of a matrix, with blocks along the rows.

    With `block=tensor`, the one scale is that for values up to `largest`. The result is in `scheme._by_rows`.
    """
    if scheme.format.block == TILED:
        return quantize_tiles(slab, scheme, lambda rows, by_row: quantize_slab(rows, 0, by_row, None, seed, device))
    slab, layout = as_floats_or_widened(slab), layout_of(slab.data.shape, 1, scheme)
    backend = _backend_named(device, scheme)
    parts = layout.empty(backend)
    job = _job(backend, slab, start, scheme, 1, tensor_scale, seed, importance)
    backend.quantize(job if largest is None else job._replace(shared=Shared(largest, largest)), layout.packed(parts))
    parts = [part.cpu().numpy() if is_tensor(part) else part for part in parts]
    if scheme.format.block == "tensor":
        parts[1:] = [part.repeat(len(slab.data), 0) for part in parts[1:]]
    return matrix_from(parts, slab.data.shape, scheme._by_rows, tensor_scale)


def _backend_named(device: str | None, *schemes: Scheme) -> Backend:
    """`device` is what `device_for_files` returned. A slab goes there only if the device can round it."""
    if device is None:
        return CPU
    found = checked_device(device)
    return backend_on(found) if rounds_on(found, *schemes) else CPU


def _job(
    backend: Backend,
    slab: Array,
    start: int,
    scheme: Scheme,
    axis: int,
    tensor_scale: float | None,
    seed: int,
    importance: Importance | None,
) -> cpu.Job:
    weights = importance.of_slab(slab, start) if importance is not None and scheme.scale == "search" else None
    job = checked_job(backend, slab, scheme, axis, weights, tensor_scale, seed)
    *others, length = job.values.shape
    blocks_in_row = math.prod(others[1:]) * -(-length // scheme.format._block_in(length))
    return job._replace(first_block=start * blocks_in_row)


def _largest_finite(slab: Array, _: int) -> float:
    return cpu.largest_finite(axis_last(slab.data, max(slab.data.ndim - 1, 0)), slab.dtype)

"""Estimate how long a pass over tensors will take on this machine, by timing a small piece of it.

An estimate is only ever shown, and the forecast corrects it as the work goes on. So nothing is timed, and the estimate
is 0, when nobody is shown progress, or when the whole is hardly larger than the piece.
"""

import math
import os
import statistics
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from time import perf_counter

from fewbits._arrays import Array
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._kernels.cpu import num_threads
from fewbits._kernels.cpu.pool import lent_threads
from fewbits._ops.slabs import Slabs, measure_slabs, quantize_slab
from fewbits._progress import is_watched

#: The size of a piece: enough that the fixed cost of a call, a seek or a sync does not pass for the rate.
_VALUES_TO_ROUND = 1 << 19
_VALUES_TO_READ = 1 << 21
_BYTES_TO_WRITE = 1 << 24
#: Work of fewer pieces than this is not timed.
_FEWEST_PIECES = 16
#: Part of a model may be in the page cache and the rest not, so reading is timed in several places.
_PLACES_TO_READ = 3
#: Stands for work that has no small piece. It is not 0, because the forecast corrects an estimate by scaling it.
_UNKNOWN_SECONDS = 1.0


def values_in(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def seconds_to_read(tensors: Sequence[Tensor]) -> float:
    """Estimate one pass that reads and decodes the tensors.

    Ask once, before anything else reads them: what has been read is in the page cache, which hides a slow disk.
    """
    values = values_in(tensors)
    if not _is_worth_timing(values, _VALUES_TO_READ):
        return 0.0
    chosen = _spread_over(tensors, _PLACES_TO_READ)
    if not chosen:
        return _UNKNOWN_SECONDS
    return values * statistics.median(_seconds_to_read_a_value(tensor) for tensor in chosen)


def seconds_to_quantize(tensors: Sequence[Tensor], schemes: Iterable[Scheme], device: str | None = None) -> float:
    """Estimate quantizing all the tensors in each of the schemes, without reading them."""
    by_rows = [scheme._untiled for scheme in schemes]

    def quantize(rows: Array) -> None:
        for scheme in by_rows:
            tensor_scale = 1.0 if scheme.format.has_tensor_scale else None
            quantize_slab(rows, 0, scheme, tensor_scale, 0, device)

    return seconds_to_apply(quantize, tensors) if by_rows else 0.0


def seconds_to_measure(tensors: Sequence[Tensor], schemes: Iterable[Scheme], device: str | None = None) -> float:
    """Estimate measuring each scheme's error on all the tensors, without reading them."""
    by_rows = [scheme._untiled for scheme in schemes]

    def measure(rows: Array) -> None:
        one_slab = Slabs(lambda start, stop: rows, [(0, len(rows.data))])
        measure_slabs(one_slab, by_rows, 1, 0, device)

    return seconds_to_apply(measure, tensors) if by_rows else 0.0


def seconds_to_apply(work: Callable[[Array], object], tensors: Sequence[Tensor]) -> float:
    """Estimate `work` on all the tensors, shared between the threads. It is given a matrix: a few rows of one."""
    values = values_in(tensors)
    if not _is_worth_timing(values, _VALUES_TO_ROUND):
        return 0.0
    chosen = _spread_over(tensors, 1)
    if not chosen:
        return _UNKNOWN_SECONDS
    rows = _first_rows(chosen[0])
    # The first call may compile a kernel, and any call may be interrupted, so the fastest counts.
    fastest = min(_seconds_on_one_thread(lambda: work(rows)) for _ in range(3))
    return fastest * values / rows.data.size / num_threads()


def seconds_to_write(nbytes: float, folder: Path) -> float:
    """Estimate writing this much in the folder, until it is on the disk and not merely in the page cache."""
    if not _is_worth_timing(nbytes, _BYTES_TO_WRITE):
        return 0.0
    # A file system may compress zeros, but not quantized weights.
    noise = os.urandom(_BYTES_TO_WRITE // 16)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            start = perf_counter()
            file.writelines([noise] * 16)
            file.flush()
            os.fsync(file.fileno())
            seconds = perf_counter() - start
    except OSError:  # The export's own checks name a full or read-only disk.
        return _UNKNOWN_SECONDS
    return seconds * nbytes / _BYTES_TO_WRITE


def _is_worth_timing(whole: float, piece: int) -> bool:
    return is_watched() and whole > _FEWEST_PIECES * piece


def _spread_over(tensors: Sequence[Tensor], places: int) -> list[Tensor]:
    """Pick tensors at even steps through the values, among those of which a small piece can be read."""
    values = values_in(tensors)
    usable = [tensor for tensor in tensors if 0 < _smallest_read(tensor) * _FEWEST_PIECES <= values]
    if not usable:
        return []
    ends = list(accumulate(math.prod(tensor.shape) for tensor in usable))
    indices = {bisect_left(ends, ends[-1] * (place + 0.5) / places) for place in range(places)}
    return [usable[index] for index in sorted(indices)]


def _smallest_read(tensor: Tensor) -> int:
    """Return how many values must be read to get one row, or 0 if there is no row."""
    if not tensor.shape or 0 in tensor.shape:
        return 0
    return math.prod(tensor.shape[1:] if tensor.can_be_cut else tensor.shape)


def _rows_holding(values: int, shape: tuple[int, ...]) -> int:
    rows = math.ceil(values / math.prod(shape[1:]))
    return min(rows, shape[0])


def _first_rows(tensor: Tensor) -> Array:
    """Return about `_VALUES_TO_ROUND` values as a matrix. A stack of experts gives part of its first expert."""
    slab = tensor.rows(0, _rows_holding(_VALUES_TO_ROUND, tensor.shape))
    matrix = slab.data.reshape(-1, slab.data.shape[-1])
    count = _rows_holding(_VALUES_TO_ROUND, matrix.shape)
    return slab._replace(data=matrix[:count, :_VALUES_TO_ROUND])


def _seconds_to_read_a_value(tensor: Tensor) -> float:
    """Read the tensor's last rows twice. What the first time takes longer is the wait for the disk."""
    stop = tensor.shape[0]
    start = stop - _rows_holding(_VALUES_TO_READ, tensor.shape) if tensor.can_be_cut else 0
    if tensor.read_rows is not None:
        tensor.rows(0, 1)  # This may compile a decoder.

    def read() -> None:
        tensor.rows(start, stop).data.copy()  # A mapped file is read only where it is touched.

    cold = _seconds_on_one_thread(read)
    warm = _seconds_on_one_thread(read)
    waiting = max(cold - warm, 0.0)
    values = (stop - start) * math.prod(tensor.shape[1:])
    # More threads decode faster, but they share the disk.
    return (waiting + warm / num_threads()) / values


def _seconds_on_one_thread(work: Callable[[], object]) -> float:
    with lent_threads(lambda drain: drain()):
        start = perf_counter()
        work()
        return perf_counter() - start

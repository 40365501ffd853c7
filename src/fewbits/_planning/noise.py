"""A weight's mean squared error over its mean square, from a sample of its rows. An imatrix weighs the errors."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Projection, projection_of
from fewbits._arrays import Array
from fewbits._checkpoints import Tensor
from fewbits._formats import Scheme
from fewbits._ops import fake_quantize
from fewbits._ops.slabs import Importance, Slabs, measure_slabs

#: Enough values for the ratio to be right to a few per cent, from this many places in the tensor.
SAMPLE = 1 << 17
_PLACES = 16
#: A lattice's search is several times slower. It gets as few as one in this many of those rows, but no fewer values.
_ONE_ROW_FOR_LATTICES_IN = 4
_LATTICE_SAMPLE = 1 << 15
#: Without an imatrix, the share of a small matrix's rows that is sampled.
_ONE_ROW_IN = 64
#: A column is an outlier with what it has above this many medians.
_HEAVIEST = 30
#: Outliers in these projections' inputs come from one token, the attention sink, and can outweigh all others a
#: thousandfold. The search fits them almost exactly, which would hide the error that every other token gets.
_MAY_MAKE_SINKS = (Projection.DOWN, Projection.OUT_OF_EXPERTS, Projection.UNKNOWN)
#: Elsewhere every token has them, and they count up to this many times all other columns. No more was measured.
_MOST_IN_OUTLIERS = 8


def relative_noise(tensor: Tensor, schemes: Sequence[Scheme], axis: int, importance: Importance | None) -> list[float]:
    """For each scheme, with blocks along `axis`. Errors count by their column's `importance`, which guides a search.

    The weight's own power is not weighted. Only so does a prior hold with and without an imatrix.
    """
    if importance is None:
        return _unweighted_noise(tensor, schemes, axis)
    values, weights = (np.concatenate(parts) for parts in zip(*_sample(tensor.held(), axis, importance), strict=True))
    counted = _capped(weights) if _may_make_sinks(tensor.name) else _with_limited_outliers(weights)

    noises = []
    for scheme in schemes:
        rows = _rows_for(scheme, values.size)
        guide = weights[rows] if scheme.scale == "search" else None
        error = fake_quantize(values[rows], scheme._untiled, importance=guide, seed=0) - values[rows]
        noise = float(np.einsum("ij,ij,ij", error, error, counted[rows], dtype=np.float64))
        signal = float(np.square(values[rows], dtype=np.float64).mean() * counted[rows].sum(dtype=np.float64))
        noises.append(noise / (signal or 1.0))
    return noises


def _unweighted_noise(tensor: Tensor, schemes: Sequence[Scheme], axis: int) -> list[float]:
    """Every value counts alike here, so far fewer of them give the ratio."""
    sample = _spread_rows(tensor, axis)
    noises: dict[Scheme, float] = {}
    for are_lattices in (False, True):
        alike = [scheme for scheme in schemes if scheme.format._is_lattice == are_lattices]
        if alike:
            rows = np.ascontiguousarray(sample.data[_rows_for(alike[0], sample.data.size)])
            noises.update(zip(alike, _noise_in(sample._replace(data=rows), alike), strict=True))
    return [noises[scheme] for scheme in schemes]


def _noise_in(rows: Array, schemes: Sequence[Scheme]) -> list[float]:
    one_slab = Slabs(lambda start, stop: rows, [(0, len(rows.data))])
    all_stats = measure_slabs(one_slab, [scheme._untiled for scheme in schemes], axis=1, seed=0, device=None)
    return [float(stats._sums.error_squares / (stats._sums.reference_squares or 1)) for stats in all_stats]


def _rows_for(scheme: Scheme, values_in_sample: int) -> slice:
    return slice(None, None, thinning_for(scheme, values_in_sample))


def thinning_for(scheme: Scheme, values_in_sample: int) -> int:
    """Return one in how many of a sample's rows are tried in this scheme."""
    if not scheme.format._is_lattice:
        return 1
    return max(1, min(_ONE_ROW_FOR_LATTICES_IN, values_in_sample // _LATTICE_SAMPLE))


def _spread_rows(tensor: Tensor, axis: int) -> Array:
    if not tensor.is_mapped or len(tensor.shape) != 2 or axis != 1:
        return Array(np.concatenate([values for values, _ in _sample(tensor.held(), axis, None)]), "float32")
    count, length = tensor.shape
    rows = max(_PLACES, min(count // _ONE_ROW_IN, SAMPLE // length))
    whole = tensor.read()
    return whole._replace(data=np.ascontiguousarray(whole.data[:: max(1, count // rows)]))


def sink_ratio(name: str, importance: Importance | None) -> float:
    """Return the power of a weight's inputs over what is left of it without an attention sink's outliers."""
    if importance is None or not _may_make_sinks(name):
        return 1.0
    columns = importance.by_column.reshape(1, -1)
    return float(columns.mean(dtype=np.float64) / _capped(columns).mean(dtype=np.float64))


def _may_make_sinks(name: str) -> bool:
    return projection_of(name) in _MAY_MAKE_SINKS


def _with_limited_outliers(weights: NDArray[Any]) -> NDArray[Any]:
    capped = _capped(weights)
    excess = weights - capped
    room = _MOST_IN_OUTLIERS * capped.sum(dtype=np.float64)
    total = excess.sum(dtype=np.float64)
    limited: NDArray[Any] = weights if total <= room else capped + excess * (room / total)
    return limited


def _capped(weights: NDArray[Any]) -> NDArray[Any]:
    most = _HEAVIEST * np.median(weights, 1, keepdims=True)
    capped: NDArray[Any] = np.minimum(weights, np.where(most > 0, most, np.inf))
    return capped


def _sample(tensor: Tensor, axis: int, importance: Importance | None) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Matrices whose rows run along `axis`, each with its values' weights."""
    count, length = tensor.shape[0], tensor.shape[axis]
    places = 1 if axis == 0 else min(count, _PLACES)
    rows = max(1, SAMPLE // (places * length))
    run = count if axis == 0 else 1 if len(tensor.shape) > 2 else min(rows, count // places)
    for start in (place * count // places for place in range(places)):
        slab = tensor.rows(start, start + run)
        weights = np.broadcast_to(
            np.float32(1) if importance is None else importance.of_slab(slab, start), slab.data.shape
        )
        values, weights = (np.moveaxis(each, axis, -1).reshape(-1, length) for each in (slab.data, weights))
        step = max(1, len(values) // rows)
        yield slab._replace(data=values[::step]).converted(np.float32), weights[::step]

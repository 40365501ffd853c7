"""Finding the weights that are too large or too small for float16 scales, without reading them all."""

from collections.abc import Iterable, Iterator

import numpy as np

from fewbits._checkpoints import Tensor
from fewbits._targets.model import Outline

#: Every format follows a matrix whose largest magnitude lies between these, even once calibration has moved it.
LEAST_USUAL = 1e-3
MOST_USUAL = 1e4

#: By matrix: its largest magnitude, or that of each of its experts, where that is not usual.
Peaks = dict[str, list[float]]


def unusual_peaks(model: Outline, names: Iterable[str]) -> Peaks:
    """Read the first row of each matrix or expert, and the rest only if that row is not usual.

    No matrix that is too small escapes this. A lone huge value does, until an export scans the weights.
    """
    peaks: Peaks = {}
    for name in names:
        shape = model.source[name].shape
        for matrix in (model.matrices[each] for each in model.matrices_of(name)):
            # The experts of a GGUF stay in one matrix, one below the other.
            is_stack = len(shape) > 2 and model.source.gguf is not None
            rows_of_one = shape[-2] if is_stack else matrix.shape[0]
            if found := list(_unusual_peaks(matrix, rows_of_one)):
                peaks[matrix.name] = found
    return peaks


def _unusual_peaks(matrix: Tensor, rows_of_one: int) -> Iterator[float]:
    for start in range(0, matrix.shape[0], rows_of_one):
        if _is_usual(_peak(matrix, start, start + 1)):
            continue
        is_whole = rows_of_one >= matrix.shape[0]
        bounds = matrix.slabs().bounds if is_whole else [(start, start + rows_of_one)]
        peak = max(_peak(matrix, *each) for each in bounds)
        # An export refuses NaN and infinity in its own words.
        if np.isfinite(peak) and not _is_usual(peak):
            yield peak


def _peak(matrix: Tensor, start: int, stop: int) -> float:
    return float(np.abs(matrix.rows(start, stop).widened()).max())


def _is_usual(peak: float) -> bool:
    return LEAST_USUAL <= peak <= MOST_USUAL

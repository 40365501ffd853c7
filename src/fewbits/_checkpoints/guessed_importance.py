"""Which of a projection's columns matter most, where there is neither text nor an imatrix to tell."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._ops.slabs import Importance

#: A taller matrix is sampled in this many runs of rows.
_RUNS = 8
_ROWS_IN_RUN = 64
#: With fewer, a column is small by chance, and all count alike.
_FEWEST_ROWS = 64
#: The limits of a column's importance, over that of the median one.
_LEAST = 1 / 30
_MOST = 1000


def guessed_importance(rows: int, read: Callable[[int, int], NDArray[Any]]) -> Importance:
    """Large inputs usually meet small weights, so a column counts by the inverse of its mean square."""
    if rows <= _RUNS * _ROWS_IN_RUN:
        sample = read(0, rows)
    else:
        starts = (run * rows // _RUNS for run in range(_RUNS))
        sample = np.concatenate([read(start, start + _ROWS_IN_RUN) for start in starts])
    # A block that is not finite decodes to NaN whatever its importance.
    finite = np.nan_to_num(sample, nan=0, posinf=0, neginf=0)
    squares = np.square(finite, dtype=np.float64, order="C").sum(0)
    if rows < _FEWEST_ROWS:
        squares[:] = 1
    usual = np.median(squares) or 1.0
    by_column = usual / squares.clip(usual / _MOST, usual / _LEAST)
    return Importance(by_column.astype(np.float32)[None], rows)

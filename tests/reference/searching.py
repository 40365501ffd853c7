"""Searching by counting, in Python's exact arithmetic."""

import numpy as np


def exactly(array):
    """Python numbers compare by their exact values. NaN is put last."""
    numbers = array.tolist() if array.dtype.kind in "iu" else array.astype(np.float64).tolist()
    return [(number != number, 0 if number != number else number) for number in numbers]


def counted(boundaries, keys, right):
    ordered = exactly(boundaries)
    return [sum(b <= key if right else b < key for b in ordered) for key in exactly(keys)]


def edges_of(dtype):
    """Sorted values where any two dtypes might disagree."""
    wholes = {
        sign * (2**power + step)
        for power in (0, 7, 8, 11, 15, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    }
    if dtype.kind in "iu":
        return np.array(sorted(n for n in wholes if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max), dtype)
    with np.errstate(over="ignore"):
        return np.sort([*map(float, wholes), -0.0, 0.7, -0.7, 1e-300, 1e300, np.inf, -np.inf, np.nan, np.nan]).astype(
            dtype
        )

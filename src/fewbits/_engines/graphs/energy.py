"""Sums of squares of activations and of their errors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A sum of squares for each of a model's outputs.
Energies = NDArray[np.float64]


@np.errstate(all="ignore")
def error_of(expected: NDArray[Any], found: NDArray[Any]) -> NDArray[Any]:
    """An infinity that both have, as in an attention mask, is no error. Nor is anything where NaN was expected."""
    return np.where((expected == found) | np.isnan(expected), 0, found - expected)


def noise_energy(expected: NDArray[Any], found: NDArray[Any]) -> float:
    if expected.shape != found.shape:
        return np.inf
    energy = float(np.square(error_of(expected, found), dtype=np.float64).sum())
    return np.inf if np.isnan(energy) else energy


def signal_energy(values: NDArray[Any]) -> float:
    return float(np.square(values, dtype=np.float64).sum(where=np.isfinite(values)))


@np.errstate(all="ignore")
def largest_share(noise: Energies, signal: Energies) -> tuple[int, float]:
    """Return which output has the most noise for its signal, and how much."""
    shares = np.where(noise > 0, noise / signal, 0.0)
    return (int(shares.argmax()), float(shares.max())) if shares.size else (0, 0.0)

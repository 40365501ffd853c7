"""Errors in a weight, as they show in its outputs. Each is large enough to stand out from rounding noise."""

import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints import Checkpoint, Tensor

Floats = NDArray[np.float32]

#: The size of an error, over that of its weight. It is about what three bits leave.
_SIZE = 0.15
#: GPTQ feeds error out of the directions in which the inputs are strongest. What is left is spread evenly, and has as
#: much power as if none were stronger than this many times the median. Measured on granite-4.0-350m.
_STRONGEST_AFTER_FEEDBACK = 16
#: Rows that tell the size of a stored error.
_SAMPLED_ROWS = 64


class WeightErrors(Protocol):
    def in_outputs(self, name: str, rows: Sequence[int], inputs: Floats) -> Floats:
        """Return what the error of these rows adds to their outputs, as [inputs, rows]."""

    def in_rows(self, name: str, rows: Sequence[int]) -> Floats:
        """Return the error of these rows themselves."""

    def amplification(self, name: str) -> float:
        """Return how many times larger those are than the error that they stand for."""


class RandomErrors:
    """Stands for noise with as much power as the weight itself, row by row."""

    def __init__(self, source: Checkpoint, seed: Sequence[int], *, will_calibrate: bool) -> None:
        self._source = source
        self._seed = seed
        self._will_calibrate = will_calibrate

    def in_outputs(self, name: str, rows: Sequence[int], inputs: Floats) -> Floats:
        # Noise times the inputs is Gaussian, with their Gram matrix as its covariance. So the noise is never made.
        powers, directions = np.linalg.eigh(inputs.astype(np.float64) @ inputs.T)
        powers = powers.clip(min=0)
        if self._will_calibrate:
            powers = _after_feedback(powers)
        mixing = (directions * np.sqrt(powers)).astype(np.float32)
        errors: Floats = mixing @ self._noise(name, rows, (len(inputs), len(rows)))
        return errors * self._sizes(name, rows)

    def in_rows(self, name: str, rows: Sequence[int]) -> Floats:
        columns = self._source[name].shape[1]
        return self._noise(name, rows, (len(rows), columns)) * self._sizes(name, rows)[:, None]

    def amplification(self, name: str) -> float:
        return _SIZE

    def _noise(self, name: str, rows: Sequence[int], shape: tuple[int, int]) -> Floats:
        random = np.random.default_rng([*self._seed, zlib.crc32(name.encode(errors="replace")), rows[0]])
        return random.standard_normal(shape, np.float32)

    def _sizes(self, name: str, rows: Sequence[int]) -> Floats:
        values = read_rows(self._source[name], rows)
        sizes: Floats = _SIZE * np.sqrt(np.einsum("ij,ij->i", values, values) / values.shape[1])
        return sizes


def power_after_feedback(inputs: Floats) -> float:
    """Return the part of the inputs' sum of squares that a calibrated weight's error still meets."""
    if not len(inputs):
        return 0.0
    return float(_after_feedback(np.linalg.eigvalsh(inputs.astype(np.float64) @ inputs.T).clip(min=0)).sum())


def _after_feedback(powers: NDArray[np.float64]) -> NDArray[np.float64]:
    # Repeated inputs leave directions with no power at all.
    median = float(np.median(powers[powers >= 1e-9 * powers.max()]))
    if median == 0:
        return powers
    even = powers.clip(max=median)
    total = float(powers.clip(max=_STRONGEST_AFTER_FEEDBACK * median).sum())
    return np.asarray(even * (total / float(even.sum())))


class StoredErrors:
    """Stands for what another file has in each weight's place."""

    def __init__(self, source: Checkpoint, actual: Checkpoint) -> None:
        self._source = source
        self._actual = actual
        self._amplifications: dict[str, float] = {}

    def in_outputs(self, name: str, rows: Sequence[int], inputs: Floats) -> Floats:
        return inputs @ self.in_rows(name, rows).T

    def in_rows(self, name: str, rows: Sequence[int]) -> Floats:
        return self._difference(name, rows) * np.float32(self.amplification(name))

    def amplification(self, name: str) -> float:
        if name not in self._amplifications:
            self._amplifications[name] = self._measured_amplification(name)
        return self._amplifications[name]

    def _measured_amplification(self, name: str) -> float:
        count = self._source[name].shape[0]
        rows = [*range(0, count, max(1, count // _SAMPLED_ROWS))]
        error = float(np.linalg.norm(self._difference(name, rows)))
        size = float(np.linalg.norm(read_rows(self._source[name], rows)))
        # Only a third of the size: damage to a few rows is far larger than its mean.
        return max(1.0, _SIZE / 3 * size / error) if error else 1.0

    def _difference(self, name: str, rows: Sequence[int]) -> Floats:
        return read_rows(self._actual[name], rows) - read_rows(self._source[name], rows)


def read_rows(tensor: Tensor, rows: Sequence[int]) -> Floats:
    """Read some rows of a matrix as float32."""
    if isinstance(rows, range):
        return tensor.rows(rows.start, rows.stop).converted(np.float32)
    return np.concatenate([tensor.rows(row, row + 1).converted(np.float32) for row in rows])

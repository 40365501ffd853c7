"""The values that a quantized tensor can take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Grid(NamedTuple):
    """A value is (code - zero point) * scale, for a code from `lowest` to `highest`."""

    #: One of each, or one for each slice along `axis`.
    scales: NDArray[np.float32]
    zero_points: NDArray[np.float32]
    axis: int
    lowest: float
    highest: float
    #: The codes' dtype, where they are no integers.
    minifloat: np.dtype[Any] | None = None

    @property
    def scale(self) -> float | None:
        """The step between neighbouring values, if the whole tensor has one."""
        if self.scales.size > 1 or self.minifloat is not None:
            return None
        return float(self.scales.item())

    def decoded(self, codes: NDArray[Any]) -> NDArray[Any]:
        scales, zero_points = self._parameters_for(codes)
        values = np.array(codes, np.float32)
        values -= zero_points
        values *= scales
        return values

    def encoded(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the nearest codes, as floats."""
        scales, zero_points = self._parameters_for(values)
        steps = values / scales
        if self.minifloat is not None:
            return np.asarray(np.clip(steps, self.lowest, self.highest)).astype(self.minifloat).astype(np.float32)
        codes = np.rint(steps) + zero_points
        return np.asarray(np.clip(codes, self.lowest, self.highest))

    def rounded(self, values: NDArray[Any]) -> NDArray[Any]:
        return self.decoded(self.encoded(values))

    def clipped(self, values: NDArray[Any]) -> NDArray[Any]:
        """Cut off what lies further beyond the grid's ends than rounding would move it, and leave the rest."""
        scales, zero_points = self._parameters_for(values)
        low = (self.lowest - 0.5 - zero_points) * scales
        high = (self.highest + 0.5 - zero_points) * scales
        return np.asarray(np.clip(values, low, high))

    def _parameters_for(self, array: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self._spread(self.scales, array.ndim), self._spread(self.zero_points, array.ndim)

    def _spread(self, parameters: NDArray[np.float32], rank: int) -> NDArray[np.float32]:
        if parameters.size == 1:
            return parameters.reshape(())
        shape = [1] * rank
        shape[self.axis] = -1
        return parameters.reshape(shape)


class DynamicGrid(NamedTuple):
    """An 8-bit grid that an operator fits to its input as it runs."""

    #: One grid spans all the axes from this one on.
    first_axis: int
    is_symmetric: bool

    def rounded(self, values: NDArray[Any]) -> NDArray[Any]:
        axes = tuple(range(values.ndim))[self.first_axis :]
        low = values.min(axes, keepdims=True, initial=0)
        high = values.max(axes, keepdims=True, initial=0)
        scales = np.maximum(-low, high) / 127 if self.is_symmetric else (high - low) / 255
        scales = np.where(scales > 0, scales, 1)
        return np.asarray(np.rint(values / scales) * scales, values.dtype)

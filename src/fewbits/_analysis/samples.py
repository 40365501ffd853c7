"""One tensor's error over many samples, in constant memory."""

import math

from fewbits._arrays import FLOATS, Array
from fewbits._kernels import cpu
from fewbits._ops import compare
from fewbits._ops.backends import backend_on, checked_device
from fewbits._report import Row, error_figures, finite_or_none
from fewbits._stats import ErrorStats


def compare_named(
    reference: Array, actual: Array, what: str, places: tuple[str, str], device: str | None = None
) -> ErrorStats:
    """`compare`, with errors that say which tensor and where. `device` is what `device_for_files` returned."""
    check_shapes(reference.data.shape, actual.data.shape, what, places)
    if reference.dtype in FLOATS and actual.dtype in FLOATS:
        if device is not None:
            return backend_on(checked_device(device)).compare(reference, actual)
        return cpu.compare(reference, actual)
    try:
        return compare(reference, actual)
    except TypeError as error:
        raise ValueError(f"{what} in {places[0]} and {places[1]} cannot be compared: {error}") from None


def check_shapes(reference: tuple[int, ...], actual: tuple[int, ...], what: str, places: tuple[str, str]) -> None:
    if reference != actual:
        raise ValueError(f"{what} has shape {reference} in {places[0]}, but {actual} in {places[1]}")


class Samples:
    """`mpeir` and `tae` are means of each sample's value, as in visq. The other figures pool all elements."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.count, self.stats = shape, 0, ErrorStats()
        self.scale: float | None = None
        self._mpeir = self._tae = self._mse = self._squared_steps = 0.0
        self._scaled_values = 0

    def add(self, stats: ErrorStats, scale: float | None = None) -> None:
        self.count += 1
        self.stats = self.stats + stats if self.count > 1 else stats
        self._mpeir, self._tae, self._mse = self._mpeir + stats.mpeir, self._tae + stats.tae, self._mse + stats.mse
        if scale is not None and 0 < scale < math.inf:
            # A dynamically quantized output has a new scale in each batch.
            steps = stats.srmse(scale)
            self._squared_steps += stats.count * steps * steps
            self._scaled_values += stats.count
            self.scale = self.scale or scale

    def row(
        self, name: str, kind: str, scheme: str | None = None, call: int | None = None, output: str | None = None
    ) -> Row:
        row = {"name": name, "kind": kind, "scheme": scheme, "call": call, "output": output, "shape": [*self.shape]}
        figures = {"mpeir": self._mpeir / self.count, "tae": self._tae / self.count}
        if self.count > 1:
            figures["sample_mse"] = self._mse / self.count
        if self.scale is not None and self._scaled_values:
            figures |= {"srmse": math.sqrt(self._squared_steps / self._scaled_values), "scale": self.scale}
        finite = {key: finite_or_none(figure) for key, figure in figures.items()}
        return {**row, "samples": self.count, **error_figures(self.stats), **finite}

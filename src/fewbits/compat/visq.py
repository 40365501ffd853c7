"""visq's error computers, on its dump folders in either layout. See docs/compat.md."""

import math
import os
from pathlib import Path

from fewbits._analysis.dumps import compare_sample
from fewbits._checkpoints.files.dumps import missing_scale, open_dumps, read_scales

__all__ = ["MPEIRComputer", "MSEComputer", "SRMSEComputer", "TAEComputer"]

_Folder = str | os.PathLike[str]
_Result = tuple[dict[str, float], float, float]


class _Computer:
    """Each tensor's mean, over all samples seen, of one `ErrorStats` figure."""

    _figure: str

    def __init__(self, fp32_dir: _Folder | None = None, fq_dir: _Folder | None = None) -> None:
        self._folders = fp32_dir, fq_dir
        self._sums: dict[str, float] = {}
        self._samples, self._lowest, self._highest = 0, math.inf, -math.inf

    def advance_on(self, fp32_dir: _Folder, fq_dir: _Folder) -> None:
        """Add a batch of samples. If it raises, nothing was added."""
        first, second = open_dumps(fp32_dir, fq_dir)
        sums, lowest, highest = dict(self._sums), self._lowest, self._highest
        pairs = {name: name for name in first.names.values()}
        for sample in first.samples:
            for compared in compare_sample(first.files(sample), second.files(sample), pairs, {}):
                name = compared.place[0]
                value = getattr(compared.stats, self._figure)
                sums[name] = sums.get(name, 0.0) + value
                # NaN compares false, so it stays in its tensor's result and out of the range.
                lowest, highest = min(lowest, value), max(highest, value)
        self._read_scales(second.folder)
        self._sums, self._lowest, self._highest = sums, lowest, highest
        self._samples += len(first.samples)

    def get_final_result(self) -> _Result:
        """Each tensor's error by name, then the two ends of visq's colour range. Nothing is reset."""
        return {name: total / self._samples for name, total in self._sums.items()}, self._lowest, self._highest

    def run(self) -> _Result:
        """Advance on the constructor's folders, and return the result."""
        fp32_dir, fq_dir = self._folders
        if fp32_dir is None or fq_dir is None:
            raise ValueError("run needs the two folders that the constructor takes; or use advance_on")
        self.advance_on(fp32_dir, fq_dir)
        return self.get_final_result()

    def _read_scales(self, folder: Path) -> None:
        """Only SRMSE needs them."""


class MPEIRComputer(_Computer):
    """The peak error over the reference's range. The colour range is always 0 to 1."""

    _figure = "mpeir"

    def get_final_result(self) -> _Result:
        return super().get_final_result()[0], 0.0, 1.0


class MSEComputer(_Computer):
    """The mean squared error. The colour range is that of single samples' values."""

    _figure = "mse"


class TAEComputer(_Computer):
    """The total absolute error. The colour range is that of single samples' values."""

    _figure = "tae"


class SRMSEComputer(_Computer):
    """The root of the MSE, over the tensor's scale in scales.txt. The colour range is 0 to the largest result."""

    _figure = "mse"

    def __init__(self, fp32_dir: _Folder | None = None, fq_dir: _Folder | None = None) -> None:
        super().__init__(fp32_dir, fq_dir)
        self._scales: dict[str, float] = {}
        self._scales_folder = Path()

    def get_final_result(self) -> _Result:
        means = super().get_final_result()[0]
        if unscaled := [name for name in means if name not in self._scales]:
            raise missing_scale(self._scales_folder, unscaled)
        results = {name: math.sqrt(mean) / self._scales[name] for name, mean in means.items()}
        return results, 0.0, max([0.0, *results.values()])

    def _read_scales(self, folder: Path) -> None:
        # Now, since a batch's folder may be gone by the time of the result.
        self._scales |= read_scales(folder) or {}
        self._scales_folder = folder

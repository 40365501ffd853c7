"""Quantize tensors and checkpoints to few-bit formats at the speed of memory, and see where it hurts."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from fewbits._version import __version__ as __version__

if _TYPE_CHECKING:
    from fewbits._analysis import analyze, diff
    from fewbits._checkpoints.files.dumps import MissingScale, SampleMismatch
    from fewbits._export import Exported, Ladder, VerificationError, export, plan
    from fewbits._formats import Format, Scheme
    from fewbits._ops import (
        Quantized,
        bucketize,
        cast,
        compare,
        dequantize,
        fake_quantize,
        huber_loss,
        measure,
        quantize,
        searchsorted,
        set_num_threads,
        smooth_l1_loss,
    )
    from fewbits._planning import Plan
    from fewbits._report import Comparison, Report
    from fewbits._stats import ErrorStats

__all__ = [
    "Comparison",
    "ErrorStats",
    "Exported",
    "Format",
    "Ladder",
    "MissingScale",
    "Plan",
    "Quantized",
    "Report",
    "SampleMismatch",
    "Scheme",
    "VerificationError",
    "analyze",
    "bucketize",
    "cast",
    "compare",
    "dequantize",
    "diff",
    "export",
    "fake_quantize",
    "huber_loss",
    "measure",
    "plan",
    "quantize",
    "searchsorted",
    "set_num_threads",
    "smooth_l1_loss",
]

# Each name is imported on first use, so that `fewbits --help` does not wait for NumPy.
_HOMES = {
    "ErrorStats": "_stats",
    "Format": "_formats",
    "Scheme": "_formats",
    "Report": "_report",
    "Comparison": "_report",
    "analyze": "_analysis",
    "diff": "_analysis",
    "plan": "_export",
    "Plan": "_planning",
    "export": "_export",
    "Exported": "_export",
    "Ladder": "_export",
    "MissingScale": "_checkpoints.files.dumps",
    "SampleMismatch": "_checkpoints.files.dumps",
    "VerificationError": "_export",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("nn", "random"):
            return _import_module(f"fewbits.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'fewbits' has no attribute {name!r}")
        globals()[name] = value = getattr(_import_module(f"fewbits.{_HOMES.get(name, '_ops')}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

"""Finding where quantization hurts."""

from fewbits._analysis.analyze import analyze
from fewbits._analysis.diff import diff

__all__ = ["analyze", "diff"]

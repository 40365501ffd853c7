"""Finding where quantization hurts."""

from fewbits._analysis.analyze import analyze
from fewbits._analysis.diff import diff
from fewbits._analysis.planning import plan

__all__ = ["analyze", "diff", "plan"]

"""Writing checkpoints that runtimes load."""

from fewbits._export.from_report import plan
from fewbits._export.pipeline import export
from fewbits._export.summary import Exported
from fewbits._targets.contents import VerificationError

__all__ = ["Exported", "VerificationError", "export", "plan"]

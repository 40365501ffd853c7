"""Writing checkpoints that runtimes load."""

from fewbits._export.from_report import plan
from fewbits._export.ladder_summary import Ladder
from fewbits._export.pipeline import export
from fewbits._export.summary import Exported
from fewbits._targets.contents import VerificationError

__all__ = ["Exported", "Ladder", "VerificationError", "export", "plan"]

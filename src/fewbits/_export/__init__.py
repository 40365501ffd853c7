"""Writing checkpoints that runtimes load."""

from fewbits._checkpoints.contents import VerificationError
from fewbits._export.pipeline import export
from fewbits._export.planning import plan
from fewbits._export.summary import Exported

__all__ = ["Exported", "VerificationError", "export", "plan"]

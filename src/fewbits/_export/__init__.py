"""Writing checkpoints that runtimes load."""

from fewbits._checkpoints.contents import VerificationError
from fewbits._export.pipeline import Exported, export

__all__ = ["Exported", "VerificationError", "export"]

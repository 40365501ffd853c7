"""Writing checkpoints that runtimes load."""

from fewbits._export.contents import VerificationError
from fewbits._export.export import Exported, export

__all__ = ["Exported", "VerificationError", "export"]

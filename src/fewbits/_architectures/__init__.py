"""What fewbits knows about each model family. No other package has an opinion on a tensor's name."""

from fewbits._architectures.architecture import Architecture, Experts, Role, is_buffer
from fewbits._architectures.families import FAMILIES, GGUF_FILE
from fewbits._architectures.folds import Fold
from fewbits._architectures.generic import architecture_of
from fewbits._architectures.in_gguf import USUAL_DEFAULTS, InGguf

__all__ = [
    "FAMILIES",
    "GGUF_FILE",
    "USUAL_DEFAULTS",
    "Architecture",
    "Experts",
    "Fold",
    "InGguf",
    "Role",
    "architecture_of",
    "is_buffer",
]

"""What fewbits knows about each model family. No other package has an opinion on a tensor's name."""

from fewbits._architectures.architecture import Architecture, Experts, InGguf, Role, is_buffer
from fewbits._architectures.families import FAMILIES
from fewbits._architectures.folds import Fold
from fewbits._architectures.generic import architecture_of

__all__ = ["FAMILIES", "Architecture", "Experts", "Fold", "InGguf", "Role", "architecture_of", "is_buffer"]

"""What fewbits knows about each model family. No other package has an opinion on a tensor's name."""

from fewbits._architectures.architecture import Architecture, Experts, Role, is_buffer
from fewbits._architectures.families import FAMILIES, GGUF_FILE
from fewbits._architectures.folds import Fold
from fewbits._architectures.generic import architecture_of
from fewbits._architectures.in_gguf import USUAL_DEFAULTS, InGguf
from fewbits._architectures.names import (
    Position,
    embeds_tower_input,
    expert_of,
    experts_module_of,
    in_layer,
    is_per_layer_embedding,
    is_position_table,
    layer_of,
    position_of,
    split_at_layer,
    without_expert,
    without_numbers,
)
from fewbits._architectures.projections import Projection, projection_of, projections_in

__all__ = [
    "FAMILIES",
    "GGUF_FILE",
    "USUAL_DEFAULTS",
    "Architecture",
    "Experts",
    "Fold",
    "InGguf",
    "Position",
    "Projection",
    "Role",
    "architecture_of",
    "embeds_tower_input",
    "expert_of",
    "experts_module_of",
    "in_layer",
    "is_buffer",
    "is_per_layer_embedding",
    "is_position_table",
    "layer_of",
    "position_of",
    "projection_of",
    "projections_in",
    "split_at_layer",
    "without_expert",
    "without_numbers",
]

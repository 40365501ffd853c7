"""Whether an export has a head of its own. mlx-lm goes by the config or the family, and transformers by the tensors."""

from fewbits._architectures import Architecture, Role, is_per_layer_embedding, is_position_table
from fewbits._architectures.mlx.families import text_settings
from fewbits._architectures.mlx.record import MlxFamily
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor, have_equal_values
from fewbits._targets.mlx.config import TIE


def heads_in(matrices: Checkpoint, architecture: Architecture) -> list[Tensor]:
    return [each for each in matrices.tensors if architecture.role(each.name) is Role.HEAD and len(each.shape) == 2]


def ties_head(matrices: Checkpoint, architecture: Architecture, family: MlxFamily) -> bool:
    """Tell whether the embedding serves as the head. Refuse a model for which mlx-lm's family has no room."""
    heads = heads_in(matrices, architecture)
    stated = [part[TIE] for part in (matrices.config, text_settings(matrices.config)) if TIE in part]
    may_tie = any(stated) or not stated
    if not heads:
        if not may_tie:
            raise ValueError(f"{matrices.label} has no head, and mlx-lm runs only models that predict tokens")
        if family.ties_head is False:
            raise ValueError(f"mlx-lm ignores {TIE} in {architecture.name}, and {matrices.label} has no other head")
        return True

    is_copy = may_tie and len(heads) == 1 and _is_copy_of_embedding(heads[0], matrices, architecture)
    if family.ties_head and not is_copy:
        raise ValueError(f"mlx-lm ignores {TIE} in {architecture.name}, and has no place for {heads[0].name}")
    # Only a tested family is known to do without its head.
    return is_copy and family.is_tested and family.ties_head is not False


def _is_copy_of_embedding(head: Tensor, matrices: Checkpoint, architecture: Architecture) -> bool:
    for tensor in matrices.tensors:
        is_other_table = is_position_table(tensor.name) or is_per_layer_embedding(tensor.name)
        if tensor.shape == head.shape and architecture.role(tensor.name) is Role.EMBEDDING and not is_other_table:
            return have_equal_values(head, tensor)
    return False

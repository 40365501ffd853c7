"""Giving a model the names of another of its family, where one of the two was read from a folder for MLX."""

from collections.abc import Mapping

from fewbits._architectures.mlx.families import mlx_family
from fewbits._architectures.mlx.placement import Piece, is_in_tower, placement_of
from fewbits._architectures.mlx.record import MlxFamily
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.matrices import as_matrices, as_stored, untransposed_name
from fewbits._checkpoints.tensor import Tensor


def named_like(model: Checkpoint, other: Checkpoint) -> Checkpoint:
    """transformers saves one family under several names. Tensors are the same if mlx-lm puts them in one place."""
    family = mlx_family(other.config)
    if not family.is_tested or family != mlx_family(model.config):
        return model
    own = as_matrices(model, model.architecture)
    theirs = as_matrices(other, other.architecture)
    names = {place: name for name, place in _places(theirs, family).items()}
    renames = {name: names[place] for name, place in _places(own, family).items() if place in names}
    return as_stored(own.view(_renamed, renames), other, other.architecture)


def _places(matrices: Checkpoint, family: MlxFamily) -> dict[str, Piece]:
    return {
        tensor.name: placement_of(untransposed_name(tensor.name), tensor.shape, family).pieces[0]
        for tensor in matrices.tensors
        if not is_in_tower(tensor.name, matrices.architecture)
    }


def _renamed(checkpoint: Checkpoint, names: Mapping[str, str]) -> list[Tensor]:
    return [tensor._replace(name=names.get(tensor.name, tensor.name)) for tensor in checkpoint.tensors]

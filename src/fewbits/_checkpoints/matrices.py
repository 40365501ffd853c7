"""Views between a model as it is stored, and as matrices whose rows all run along their layer's input."""

from collections.abc import Collection

from fewbits._architectures import Architecture
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.experts import is_stack, split, stacked
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

#: How the name of a transposed weight ends, in place of ".weight".
TRANSPOSED = ".transposed.weight"


def as_matrices(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """View the model with its experts one by one, and with weights that are stored [in, out] transposed."""
    renamed = checkpoint.view(_renamed, {name: _usual_name(name, architecture) for name in checkpoint})
    stacks = [tensor.name for tensor in renamed.tensors if is_stack(tensor.shape, tensor.name, architecture.experts)]
    turned = [tensor.name for tensor in checkpoint.tensors if _is_turned(tensor, architecture)]
    return split(renamed, architecture.experts, stacks).view(_transposed, frozenset(turned))


def matrices_of(tensor: Tensor, architecture: Architecture) -> list[str]:
    """List the names under which `as_matrices` has this tensor."""
    name = _usual_name(tensor.name, architecture)
    experts = architecture.experts
    if is_stack(tensor.shape, name, experts):
        return [part for expert in range(tensor.shape[0]) for part in experts.part_names(name, expert)]
    return [_other_way(name) if _is_turned(tensor, architecture) else name]


def as_stored(matrices: Checkpoint, stored: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Undo `as_matrices(stored, ...)`, for those tensors whose parts are all there."""
    usual = {}
    for tensor in stored.tensors:
        if all(part in matrices for part in matrices_of(tensor, architecture)):
            usual[_usual_name(tensor.name, architecture)] = tensor.name
    stacks = [name for name, own in usual.items() if is_stack(stored[own].shape, name, architecture.experts)]
    return stacked(transposed_back(matrices), architecture.experts, stacks).view(_renamed, usual)


def transposed(tensor: Tensor) -> Tensor:
    def read_rows(start: int, stop: int) -> Array:
        whole = tensor.read()
        return whole._replace(data=whole.data.T[start:stop])

    return tensor_by_rows(tensor.name, tensor.shape[::-1], tensor.dtype, read_rows)


def transposed_back(checkpoint: Checkpoint) -> Checkpoint:
    names = frozenset(name for name in checkpoint if name.endswith(TRANSPOSED))
    return checkpoint.view(_transposed, names) if names else checkpoint


def untransposed_name(name: str) -> str:
    return _other_way(name) if name.endswith(TRANSPOSED) else name


def _usual_name(name: str, architecture: Architecture) -> str:
    for older_end, usual_end in architecture.experts.older_names.items():
        if name.endswith(older_end):
            return name.removesuffix(older_end) + usual_end
    return name


def _is_turned(tensor: Tensor, architecture: Architecture) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight") and architecture.is_transposed(tensor.name)


def _other_way(name: str) -> str:
    if name.endswith(TRANSPOSED):
        return name.removesuffix(TRANSPOSED) + ".weight"
    return name.removesuffix(".weight") + TRANSPOSED


def _renamed(checkpoint: Checkpoint, names: dict[str, str]) -> list[Tensor]:
    return [tensor._replace(name=names.get(tensor.name, tensor.name)) for tensor in checkpoint.tensors]


def _transposed(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    tensors = []
    for tensor in checkpoint.tensors:
        if tensor.name in names:
            tensor = transposed(tensor)._replace(name=_other_way(tensor.name))
        tensors.append(tensor)
    return tensors

"""Where each of transformers' matrices and vectors lies in a GGUF. Most names come from the gguf package's own maps.

A GGUF tensor's rows are counted through all its axes but the last. A vector's rows, and a bias's, are its values.
"""

import math
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Architecture, InGguf, Projection, Role, expert_of
from fewbits._architectures import names as tensor_names
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.matrices import untransposed_name
from fewbits._checkpoints.tensor import Tensor

_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


class Part(NamedTuple):
    """Some of a tensor's rows, which are the rows of a GGUF tensor from `first` on."""

    name: str
    first: int
    rows: range


class Placement(NamedTuple):
    parts: tuple[Part, ...]
    #: The size of an attention head, if rows are reordered within each. Otherwise 0.
    head: int = 0
    #: The GGUF holds (value + offset) * factor.
    offset: float = 0
    factor: float = 1


def placements(
    matrices: Checkpoint, architecture: Architecture, family: InGguf, head: int, query_factor: float = 1
) -> dict[str, Placement]:
    """Place those tensors of an `as_matrices` view that llama.cpp has a name for."""
    name_map = gguf.get_tensor_name_map(_ARCHITECTURES[family.architecture], 1)
    has_experts = any(map(architecture.experts.stack_of, matrices))
    shared = "_shexp" if has_experts else ""
    found = {}
    for tensor in matrices.tensors:
        if architecture.role(tensor.name) in (Role.BUFFER, Role.VISION) or not tensor.shape:
            continue
        name = tensor_names.without_model_prefix(untransposed_name(tensor.name))
        layer = tensor_names.layer_of(tensor.name)
        rows = row_count(tensor)
        full_name = name if name.startswith("lm_head") else family.prefix + name
        in_first_layer = tensor_names.in_layer(full_name, 0)
        if architecture.experts.stack_of(tensor.name):
            parts = _parts_of_expert(tensor, architecture)
        elif end := next((end for end in family.names if name.endswith(end)), None):
            # The family names these itself. A fused matrix has several names, which share its rows.
            parts = []
            for number, stem in enumerate(family.names[end]):
                share = _share(rows, number, len(family.names[end]), architecture.experts.is_interleaved)
                parts.append(Part(f"blk.{layer}.{stem.format(shared=shared)}", 0, share))
        elif gguf_name := name_map.get_name(in_first_layer, (".weight", ".bias")):
            parts = [Part(tensor_names.in_layer(gguf_name, layer), 0, range(rows))]
        else:
            continue
        is_rotary = architecture.part(parts[0].name) in (Projection.Q, Projection.K)
        found[tensor.name] = Placement(
            tuple(parts),
            head=head if is_rotary and family.permutes_rotary else 0,
            offset=family.norm_offset if parts[0].name.endswith("norm.weight") else 0,
            factor=query_factor if parts[0].name.endswith("attn_q_norm.weight") else 1,
        )
    return found


def is_flat(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) < 2 or name.endswith("bias")


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape if is_flat(tensor.name, tensor.shape) else tensor.shape[:-1])


def permuted(rows: NDArray[Any], head: int, *, to_gguf: bool) -> NDArray[Any]:
    """A rotary pair is rows j and j + head / 2 in transformers, and neighbours in llama.cpp's Llama."""
    if not head:
        return rows
    pairs = (2, head // 2) if to_gguf else (head // 2, 2)
    return np.ascontiguousarray(rows.reshape(-1, *pairs, *rows.shape[1:]).swapaxes(1, 2)).reshape(rows.shape)


def _share(rows: int, number: int, count: int, is_interleaved: bool) -> range:
    """Return the rows of a fused matrix that belong to one of its `count` parts."""
    if is_interleaved:
        return range(number, rows, count)
    return range(rows * number // count, rows * (number + 1) // count)


def _parts_of_expert(tensor: Tensor, architecture: Architecture) -> list[Part]:
    experts = architecture.experts
    rows = tensor.shape[0]
    expert = expert_of(tensor.name)
    assert expert is not None
    siblings = experts.part_names(str(experts.stack_of(tensor.name)), expert)
    stems = ("gate", "up") if len(siblings) == 2 else ("down",)
    stacks = [f"blk.{tensor_names.layer_of(tensor.name)}.ffn_{stem}_exps.weight" for stem in stems]
    number = siblings.index(tensor.name)
    if not experts.is_interleaved or len(stacks) == 1:
        return [Part(stacks[number], expert * rows, range(rows))]
    # This is one half of an expert's rows, which are gate's and up's in turn.
    before = number * rows
    parts = []
    for turn, stack in enumerate(stacks):
        placed_before = len(range(turn, before, 2))
        own_rows = range((turn - before) % 2, rows, 2)
        parts.append(Part(stack, expert * rows + placed_before, own_rows))
    return parts

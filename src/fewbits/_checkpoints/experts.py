"""Views between the two ways to store experts: in stacks, and one by one."""

from collections.abc import Collection
from functools import partial

import numpy as np

from fewbits._architectures import Experts
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows


def split(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> Checkpoint:
    """With each of the named stacks replaced by a matrix, [out, in], for each part of each expert."""
    return checkpoint.view(_split, experts, frozenset(stacks)) if stacks else checkpoint


def stacked(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> Checkpoint:
    """With each of the named stacks in place of its parts."""
    return checkpoint.view(_stacked, experts, frozenset(stacks)) if stacks else checkpoint


def stored_like(checkpoint: Checkpoint, other: Checkpoint, experts: Experts) -> Checkpoint:
    """With its experts stacked where the other's are, and one by one where the other's are."""
    to_stack = {stack for stack in stacks_of_parts(checkpoint, experts) if stack in other}
    to_split = {stack for stack in stacks_of_parts(other, experts) if stack in checkpoint}
    to_split = {stack for stack in to_split if is_stack(checkpoint[stack].shape, stack, experts)}
    return split(stacked(checkpoint, experts, to_stack - to_split), experts, to_split - to_stack)


def stacks_of_parts(names: Collection[str], experts: Experts) -> set[str]:
    return {stack for stack in map(experts.stack_of, names) if stack}


def is_stack(shape: Collection[int], name: str, experts: Experts) -> bool:
    """Whether `split` can take this tensor apart."""
    parts = len(experts.parts_in(name))
    return len(shape) == 3 and parts > 0 and not [*shape][2 if experts.is_transposed else 1] % parts


def _split(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> list[Tensor]:
    tensors = [tensor for tensor in checkpoint.tensors if tensor.name not in stacks]
    for stack in (checkpoint[name] for name in sorted(stacks)):
        outputs, inputs = stack.shape[:0:-1] if experts.is_transposed else stack.shape[1:]
        rows = outputs // len(experts.parts_in(stack.name))
        for expert in range(stack.shape[0]):
            for number, name in enumerate(experts.part_names(stack.name, expert)):
                read_rows = partial(_rows_of_part, stack, expert, number * rows, experts.is_transposed)
                tensors.append(tensor_by_rows(name, (rows, inputs), stack.dtype, read_rows))
    return tensors


def _rows_of_part(stack: Tensor, expert: int, first: int, is_transposed: bool, start: int, stop: int) -> Array:
    array = stack.rows(expert, expert + 1)
    matrix = array.data[0].T if is_transposed else array.data[0]
    return array._replace(data=matrix[first + start : first + stop])


def _stacked(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> list[Tensor]:
    tensors, members = [], {stack: set[str]() for stack in sorted(stacks)}
    for tensor in checkpoint.tensors:
        if (stack := experts.stack_of(tensor.name)) in members:
            members[stack].add(tensor.name)
        else:
            tensors.append(tensor)
    for stack, held in members.items():
        width = len(experts.parts_in(stack))
        names = [experts.part_names(stack, expert) for expert in range(-(-len(held) // width))]
        if missing := [name for group in names for name in group if name not in held]:
            raise ValueError(f"{checkpoint.label} lacks {missing[0]}, though it has that layer's other experts")
        parts = [[checkpoint[name] for name in group] for group in names]
        first = parts[0][0]
        if odd := [part for group in parts for part in group if part.shape != first.shape or len(part.shape) != 2]:
            raise ValueError(f"{odd[0].name} of {checkpoint.label} has not the shape of the other experts")
        matrix = (width * first.shape[0], first.shape[1])
        shape = (len(parts), *(matrix[::-1] if experts.is_transposed else matrix))
        is_one_dtype = all(part.dtype == first.dtype for group in parts for part in group)
        dtype = first.dtype if is_one_dtype else "float32"
        tensors.append(tensor_by_rows(stack, shape, dtype, partial(_experts_of, parts, dtype, experts.is_transposed)))
    return tensors


def _experts_of(parts: list[list[Tensor]], dtype: str, is_transposed: bool, start: int, stop: int) -> Array:
    arrays = [part.read() for group in parts[start:stop] for part in group]
    rows = np.concatenate([array.data if array.dtype == dtype else array.converted(np.float32) for array in arrays])
    stack = rows.reshape(stop - start, -1, rows.shape[1])
    return Array(stack.swapaxes(1, 2) if is_transposed else stack, dtype)

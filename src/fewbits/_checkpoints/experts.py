"""Views between the two ways to store experts: in stacks, and one by one."""

from collections.abc import Collection
from functools import partial
from itertools import chain

import numpy as np

from fewbits._architectures import Experts
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.division import ceil_div
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows


def split(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> Checkpoint:
    """Replace each of the named stacks by a matrix, [out, in], for each part of each expert."""
    return checkpoint.view(_split, experts, frozenset(stacks)) if stacks else checkpoint


def stacked(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> Checkpoint:
    """Put each of the named stacks in place of its parts."""
    return checkpoint.view(_stacked, experts, frozenset(stacks)) if stacks else checkpoint


def stored_like(checkpoint: Checkpoint, other: Checkpoint, experts: Experts) -> Checkpoint:
    """Stack the experts where the other checkpoint stacks them, and split them where it has them one by one."""
    to_stack = {stack for stack in stacks_of_parts(checkpoint, experts) if stack in other}
    to_split = {stack for stack in stacks_of_parts(other, experts) if stack in checkpoint}
    to_split = {stack for stack in to_split if is_stack(checkpoint[stack].shape, stack, experts)}
    return split(stacked(checkpoint, experts, to_stack - to_split), experts, to_split - to_stack)


def stacks_of_parts(names: Collection[str], experts: Experts) -> set[str]:
    return {stack for stack in map(experts.stack_of, names) if stack}


def is_stack(shape: Collection[int], name: str, experts: Experts) -> bool:
    """Tell whether `split` can take this tensor apart."""
    parts = len(experts.parts_in(name))
    if len(shape) != 3 or parts == 0:
        return False
    _, rows, columns = shape
    outputs = columns if experts.is_transposed else rows
    return outputs % parts == 0


def _split(checkpoint: Checkpoint, experts: Experts, stacks: Collection[str]) -> list[Tensor]:
    tensors = [tensor for tensor in checkpoint.tensors if tensor.name not in stacks]
    for stack_name in sorted(stacks):
        stack = checkpoint[stack_name]
        if experts.is_transposed:
            _, inputs, outputs = stack.shape
        else:
            _, outputs, inputs = stack.shape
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
    tensors = []
    members: dict[str, set[str]] = {stack: set() for stack in sorted(stacks)}
    for tensor in checkpoint.tensors:
        if (stack := experts.stack_of(tensor.name)) in members:
            members[stack].add(tensor.name)
        else:
            tensors.append(tensor)
    for stack, names in members.items():
        tensors.append(_stack(stack, names, checkpoint, experts))
    return tensors


def _stack(stack: str, members: set[str], checkpoint: Checkpoint, experts: Experts) -> Tensor:
    parts_per_expert = len(experts.parts_in(stack))
    by_expert = []
    for expert in range(ceil_div(len(members), parts_per_expert)):
        names = experts.part_names(stack, expert)
        if missing := [name for name in names if name not in members]:
            raise ValueError(f"{checkpoint.label} lacks {missing[0]}, though it has that layer's other experts")
        by_expert.append([checkpoint[name] for name in names])

    first = by_expert[0][0]
    dtype = first.dtype
    for part in chain.from_iterable(by_expert):
        if part.shape != first.shape or len(part.shape) != 2:
            raise ValueError(f"{part.name} of {checkpoint.label} has not the shape of the other experts")
        if part.dtype != first.dtype:
            dtype = "float32"
    outputs = parts_per_expert * first.shape[0]
    inputs = first.shape[1]
    matrix = (inputs, outputs) if experts.is_transposed else (outputs, inputs)
    read_rows = partial(_experts_of, by_expert, dtype, experts.is_transposed)
    return tensor_by_rows(stack, (len(by_expert), *matrix), dtype, read_rows)


def _experts_of(parts: list[list[Tensor]], dtype: str, is_transposed: bool, start: int, stop: int) -> Array:
    arrays = [part.read() for group in parts[start:stop] for part in group]
    rows = np.concatenate([array.data if array.dtype == dtype else array.converted(np.float32) for array in arrays])
    stack = rows.reshape(stop - start, -1, rows.shape[1])
    return Array(stack.swapaxes(1, 2) if is_transposed else stack, dtype)

"""Fold into the weights what a `transform_config` has the runtime do to a layer's inputs and outputs.

The result computes what the runtime does, as a plain model. Under QuIP's scheme it has the original's weights again.
Transforms of the weights themselves are never reversed: if their counterpart is missing, the model is broken.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Role
from fewbits._arrays import FLOATS, Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor
from fewbits._words import counted, first_few

_KEY = "transform_config"
_HADAMARDS = ("hadamard", "random-hadamard")
_OF_ACTIVATIONS = ("input", "output")
_OF_WEIGHTS = ("weight_input", "weight_output")
_OF_ATTENTION = ("q_attn", "k_cache")
#: A matrix that is not stored is made in memory, so a config alone must not be able to ask for any size.
_LARGEST_MADE = 1 << 14

Floats = NDArray[np.float32]


class _UnsupportedError(Exception):
    """The runtime does something that no plain model does, or that we cannot work out from the checkpoint."""


class _Step(NamedTuple):
    """One entry of a group's `apply`."""

    group: str
    scheme: Mapping[str, Any]
    location: str
    is_inverse: bool
    targets: list[str]
    ignored: list[str]


def with_transforms_folded(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Checkpoint:
    """`options` is the quantization_config. If any transform cannot be folded, none is, and the checkpoint says so."""
    if not options.get(_KEY):
        return checkpoint
    try:
        steps = list(_steps_in(options[_KEY]))
        _check_attention(steps, options)
        return _folded(checkpoint, steps)
    except (_UnsupportedError, LookupError, TypeError, AttributeError, re.error):
        return replace(checkpoint, unknown_methods=(*checkpoint.unknown_methods, _KEY))


def _steps_in(config: Mapping[str, Any]) -> Iterator[_Step]:
    for group, scheme in config["config_groups"].items():
        for entry in scheme.get("apply", ()):
            if entry["location"] not in (*_OF_ACTIVATIONS, *_OF_WEIGHTS, *_OF_ATTENTION):
                raise _UnsupportedError
            targets = _as_list(entry.get("targets") or [])
            ignored = _as_list(entry.get("ignore") or [])
            yield _Step(group, scheme, entry["location"], bool(entry.get("inverse")), targets, ignored)


def _as_list(patterns: str | list[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _check_attention(steps: list[_Step], options: Mapping[str, Any]) -> None:
    """One rotation of both queries and keys changes nothing, unless the keys are then rounded."""
    queries = [step._replace(location="") for step in steps if step.location == "q_attn"]
    keys = [step._replace(location="") for step in steps if step.location == "k_cache"]
    is_orthogonal = all(step.scheme["type"] in _HADAMARDS for step in keys)
    if queries != keys or not is_orthogonal or (keys and options.get("kv_cache_scheme")):
        raise _UnsupportedError


def _folded(checkpoint: Checkpoint, steps: list[_Step]) -> Checkpoint:
    # Each transform is a submodule, named after its group and location. Layers share a matrix, which is stored once.
    submodules = {f"{step.group}_{step.location}" for step in steps}
    stored = {}
    tensors = {}
    for name, tensor in checkpoint.items():
        module = f".{name}".split(".")[-2]
        if module in submodules:
            stored[name] = tensor
        else:
            tensors[name] = tensor
    matrices = [name for name, tensor in tensors.items() if name.endswith(".weight") and len(tensor.shape) == 2]
    targeted = []
    for step in steps:
        weights = [name for name in matrices if _is_target(name, step, checkpoint)]
        targeted.append((step, weights))

    changed: list[str] = []
    for step, weights in targeted:
        if step.location in _OF_ACTIVATIONS:
            _check_targets(step, weights, checkpoint)
            for weight in weights:
                transformed = _with_step(step, weight, tensors, stored)
                tensors |= transformed
                changed += transformed

    notes = [*checkpoint.notes]
    if count := len(set(changed).intersection(matrices)):
        notes.append(f"Folded the {_KEY} of {checkpoint.label} into {counted(count, 'weight')}.")
    if rotated := _left_rotated(targeted):
        notes.append(
            f"The {_KEY} of {checkpoint.label} leaves weights rotated: {first_few(rotated, 1)}. Their values are not "
            "comparable with the original's; compare with --text."
        )
    folded = checkpoint.folded | dict.fromkeys(changed)
    return replace(checkpoint, tensors=[*tensors.values()], folded=folded, notes=notes)


def _is_target(weight: str, step: _Step, checkpoint: Checkpoint) -> bool:
    architecture = checkpoint.architecture
    modules = (weight.removesuffix(".weight"), architecture.module_name(weight))
    kind = "Embedding" if architecture.role(weight) is Role.EMBEDDING else "Linear"

    def matches(pattern: str) -> bool:
        if pattern.startswith("re:"):
            return any(re.match(pattern.removeprefix("re:"), module) for module in modules)
        return pattern in (*modules, kind)

    return any(map(matches, step.targets)) and not any(map(matches, step.ignored))


def _check_targets(step: _Step, weights: list[str], checkpoint: Checkpoint) -> None:
    """vLLM transforms only plain linear layers. A tied head has no weight of its own to fold into."""
    architecture = checkpoint.architecture
    for weight in weights:
        is_plain = architecture.role(weight) not in (Role.EMBEDDING, Role.ROUTER, Role.EXPERT)
        if not is_plain or architecture.is_transposed(weight) or checkpoint[weight].dtype not in FLOATS:
            raise _UnsupportedError
    roles = set(map(architecture.role, checkpoint))
    is_tied = Role.EMBEDDING in roles and Role.HEAD not in roles
    if not weights or (is_tied and _is_target("lm_head.weight", step, checkpoint)):
        raise _UnsupportedError


def _left_rotated(targeted: list[tuple[_Step, list[str]]]) -> list[str]:
    """List the weights whose transform another weight makes up for, and not the runtime: SpinQuant's R1 and R2."""
    undone_by_runtime: set[tuple[str, str, str]] = set()
    for step, weights in targeted:
        if step.location in _OF_ACTIVATIONS:
            undone_by_runtime.update((name, step.group, f"weight_{step.location}") for name in weights)
    rotated: list[str] = []
    for step, weights in targeted:
        if step.location in _OF_WEIGHTS:
            rotated += [name for name in weights if (name, step.group, step.location) not in undone_by_runtime]
    return list(dict.fromkeys(rotated))


def _with_step(
    step: _Step, name: str, tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The runtime multiplies activations by a block-diagonal T, so W becomes W T' or T' W, and b becomes b T."""
    weight = tensors[name]
    module = name.removesuffix("weight")
    length = weight.shape[1 if step.location == "input" else 0]
    size = step.scheme.get("head_dim") or length
    if type(size) is not int or size <= 0 or length % size:
        raise _UnsupportedError
    block = _block_of(step, module, size, stored)
    if step.location == "input":
        return {name: _computed(weight, lambda values: _times(values, block().T))}
    changed = {name: _computed(weight, lambda values: _times(values.T, block()).T)}
    if (bias := tensors.get(f"{module}bias")) is not None:
        if bias.shape != (length,):
            raise _UnsupportedError
        changed[bias.name] = _computed(bias, lambda values: _times(values, block()))
    return changed


def _block_of(step: _Step, module: str, size: int, stored: Mapping[str, Tensor]) -> Callable[[], Floats]:
    """Return a function that computes one block of T."""
    matrix = _stored_part(step, module, "weight", (size, size), stored)
    if step.scheme["type"] == "random-matrix" and matrix is not None:
        return lambda: matrix.read().converted(np.float32)
    is_sylvester = step.scheme["type"] == "hadamard" and size.bit_count() == 1 and size <= _LARGEST_MADE
    if step.scheme["type"] not in _HADAMARDS or (matrix is None and not is_sylvester):
        raise _UnsupportedError
    order = None
    if step.scheme.get("randomize"):
        order = _stored_part(step, module, "perm", (size,), stored)
        if order is None or not order.dtype.startswith("int") or sorted(order.read().data.tolist()) != [*range(size)]:
            raise _UnsupportedError
    return partial(_hadamard, size, matrix, order, step.is_inverse)


def _stored_part(
    step: _Step, module: str, part: str, shape: tuple[int, ...], stored: Mapping[str, Tensor]
) -> Tensor | None:
    """Return the module's own tensor of a transform, or else the one of this shape that its group shares."""
    own = stored.get(f"{module}{step.group}_{step.location}.{part}")
    if own is not None and own.shape != shape:
        raise _UnsupportedError
    # A Hadamard matrix is stored alike for every location. Any other is stored inverted where that is asked for.
    locations = (*_OF_ACTIVATIONS, *_OF_ATTENTION) if step.scheme["type"] in _HADAMARDS else (step.location,)
    endings = tuple(f".{step.group}_{location}.{part}" for location in locations)
    shared = (tensor for name, tensor in stored.items() if name.endswith(endings) and tensor.shape == shape)
    return own or next(shared, None)


def _hadamard(size: int, stored: Tensor | None, order: Tensor | None, is_inverse: bool) -> Floats:
    matrix = _sylvester(size) if stored is None else stored.read().converted(np.float32)
    if order is not None:
        indices = order.read().data
        matrix = matrix[np.ix_(indices, indices)]
    matrix /= np.float32(math.sqrt(size))
    return matrix.T if is_inverse else matrix


def _sylvester(size: int) -> Floats:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def _times(rows: Floats, block: Floats) -> Floats:
    return (rows.reshape(-1, len(block)) @ block).reshape(rows.shape)


def _computed(tensor: Tensor, change: Callable[[Floats], Floats]) -> Tensor:
    """Return the changed tensor. It is read whole: a slab would need the whole block, and for outputs every row."""

    def read() -> Array:
        return Array(np.ascontiguousarray(change(tensor.read().converted(np.float32))), "float32")

    return Tensor(tensor.name, tensor.shape, "float32", read)

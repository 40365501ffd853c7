"""A GGUF's tensors under transformers' names, and in its order of rows: the inverse of their placements."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import FAMILIES, GGUF_FILE, Architecture, Role
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf.hyperparameters import Hyperparameters
from fewbits._checkpoints.files.gguf.placement import Placement, is_flat, permuted, placements
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.matrices import as_matrices, as_stored
from fewbits._checkpoints.tensor import Tensor, overlap, tensor_by_rows
from fewbits._ops import Quantized

Wanted = Mapping[str, tuple[tuple[int, ...], Placement]]


def gathered(matrices: Checkpoint, wanted: Wanted) -> Checkpoint:
    """Gather the wanted tensors from a GGUF that was read `as_matrices`. Its other tensors keep their names."""
    return matrices.view(_gathered, wanted)


def like_transformers(checkpoint: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Return the GGUF with those of its tensors that `model` has named and laid out as `model` stores them."""
    name = str((checkpoint.gguf or {}).get("general.architecture"))
    architecture = _with_gguf_names(model.architecture, name)
    family = architecture.gguf
    if family is None or name not in (family.architecture, family.plain_architecture):
        note = f"The names of a GGUF of the architecture {name} are not mapped: pair them with --name."
        return replace(checkpoint, notes=[*checkpoint.notes, note])

    query_factor = 1.0
    if family.norm_offset and model.config:
        query_factor = Hyperparameters(model.config, family).query_factor
    matrices = as_matrices(model, architecture)
    placed = placements(matrices, architecture, family, _head_size(checkpoint, name), query_factor)
    wanted = {own: (matrices[own].shape, placement) for own, placement in placed.items()}
    stored = read_gguf(checkpoint.files[0], checkpoint.label, as_matrices=True)
    stored = replace(stored, notes=checkpoint.notes)
    return as_stored(gathered(stored, wanted), model, architecture)


def _with_gguf_names(architecture: Architecture, gguf_architecture: str) -> Architecture:
    """If the model's own family has no GGUF names, borrow those of a family that llama.cpp runs the same way."""
    if architecture.gguf is not None:
        return architecture
    for other in FAMILIES:
        is_named_so = other.gguf is not None and other.gguf.architecture == gguf_architecture
        if is_named_so and other.experts.stacks == architecture.experts.stacks:
            return other
    return architecture


def _head_size(checkpoint: Checkpoint, architecture: str) -> int:
    heads = (checkpoint.gguf or {}).get(f"{architecture}.attention.head_count")
    queries = next((tensor for tensor in checkpoint.tensors if tensor.name.endswith(".attn_q.weight")), None)
    if queries is None:
        return 0
    if type(heads) is not int or heads < 1 or not queries.shape or queries.shape[0] % (2 * heads):
        raise ValueError(f"{checkpoint.label} is damaged: {heads} heads do not fit {queries.name}")
    return queries.shape[0] // heads


def _gathered(matrices: Checkpoint, wanted: Wanted) -> list[Tensor]:
    tensors = []
    used: set[str] = set()
    for name, (shape, placement) in wanted.items():
        if all(part.name in matrices for part in placement.parts):
            used.update(part.name for part in placement.parts)
            tensors.append(_tensor(name, shape, placement, matrices))
    return tensors + [tensor for tensor in matrices.tensors if tensor.name not in used]


def _tensor(name: str, shape: tuple[int, ...], placement: Placement, matrices: Checkpoint) -> Tensor:
    sources = [matrices[part.name] for part in placement.parts]
    flat = is_flat(name, shape)
    if flat:
        sources = [source.reshaped(math.prod(source.shape)) for source in sources]
    rows = math.prod(shape) if flat else shape[0]
    row_shape = () if flat else shape[1:]
    has_whole_heads = rows % (placement.head or 1) == 0
    for source, part in zip(sources, placement.parts, strict=True):
        if len(part.rows) == rows and GGUF_FILE.role(part.name) is not Role.EXPERT:
            rows_fit = source.shape[0] == rows
        else:
            rows_fit = part.first + len(part.rows) <= source.shape[0]
        if not rows_fit or source.shape[1:] != row_shape or not has_whole_heads:
            raise ValueError(f"{name} has the shape {shape}, but {part.name} of {matrices.label} has {source.shape}")

    is_changed = placement.offset != 0 or placement.factor != 1
    dtype = sources[0].dtype
    if is_changed or any(source.dtype != dtype for source in sources):
        dtype = "float32"

    def values(source: Tensor, start: int, stop: int) -> NDArray[Any]:
        array = source.rows(start, stop)
        data = array.data if array.dtype == dtype else array.converted(np.float32)
        if is_changed:
            data = data / np.float32(placement.factor) - np.float32(placement.offset)
        return data

    def read_rows(start: int, stop: int) -> Array:
        if flat:
            return Array(_rows(placement, sources, values, 0, rows).reshape(shape)[start:stop], dtype)
        return Array(_rows(placement, sources, values, start, stop), dtype)

    tensor = tensor_by_rows(name, shape, dtype, read_rows)
    encoding = sources[0].encoding
    if encoding is None or not encoding.scheme.format._is_ggml or any(each.encoding != encoding for each in sources):
        return tensor
    return tensor._replace(read_codes=partial(_read_codes, placement, sources))


def _read_codes(placement: Placement, sources: list[Tensor], start: int, stop: int) -> Quantized:
    codes = _rows(placement, sources, lambda source, *bounds: source.read_codes(*bounds).codes, start, stop)
    assert sources[0].encoding is not None
    # The records of ggml's own types hold their scales.
    no_scales = np.empty((stop - start, 0), np.float16)
    return Quantized(codes, no_scales, shape=(stop - start, sources[0].shape[1]), scheme=sources[0].encoding.scheme)


def _rows(
    placement: Placement, sources: list[Tensor], read: Callable[[Any, int, int], NDArray[Any]], start: int, stop: int
) -> NDArray[Any]:
    """Read these rows from all the parts, in transformers' order. Rotary rows are put back a whole head at a time."""
    head = placement.head or 1
    first = start - start % head
    last = stop + -stop % head
    pieces = []
    for source, part in zip(sources, placement.parts, strict=True):
        skipped, rows = overlap(part.rows, first, last)
        pieces.append((rows, read(source, part.first + skipped, part.first + skipped + len(rows))))
    whole = pieces[0][1]
    if len(pieces) > 1:
        whole = np.empty((last - first, *whole.shape[1:]), whole.dtype)
        for rows, piece in pieces:
            whole[rows.start : rows.stop : rows.step] = piece
    return permuted(whole, placement.head, to_gguf=False)[start - first : stop - first]

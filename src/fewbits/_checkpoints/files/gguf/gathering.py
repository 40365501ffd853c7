"""A GGUF's tensors under transformers' names, and in its order of rows: the inverse of their placements."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import FAMILIES, GGUF_FILE, Role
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
    """From a GGUF that was read `as_matrices`. Those of its tensors that are not wanted keep their names."""
    return matrices.view(_gathered, wanted)


def like_transformers(checkpoint: Checkpoint, model: Checkpoint) -> Checkpoint:
    """A GGUF with those of its tensors that `model` has, as `model` stores them."""
    metadata, architecture = checkpoint.gguf or {}, model.architecture
    name = str(metadata.get("general.architecture"))
    if architecture.gguf is None:
        known = (each for each in FAMILIES if each.gguf and each.gguf.architecture == name)
        architecture = next(
            (each for each in known if each.experts.stacks == architecture.experts.stacks), architecture
        )
    if (family := architecture.gguf) is None or name not in (family.architecture, family.plain_architecture):
        note = f"The names of a GGUF of the architecture {name} are not mapped: pair them with --name."
        return replace(checkpoint, notes=[*checkpoint.notes, note])
    factor = Hyperparameters(model.config, family).query_factor if family.norm_offset and model.config else 1
    matrices = as_matrices(model, architecture)
    found = placements(matrices, architecture, family, _head_size(checkpoint, name) * family.permutes_rotary, factor)
    stored = replace(read_gguf(checkpoint.files[0], checkpoint.label, True), notes=checkpoint.notes)
    wanted = {own: (matrices[own].shape, placement) for own, placement in found.items()}
    return as_stored(gathered(stored, wanted), model, architecture)


def _head_size(checkpoint: Checkpoint, architecture: str) -> int:
    heads = (checkpoint.gguf or {}).get(f"{architecture}.attention.head_count")
    queries = next((tensor for tensor in checkpoint.tensors if tensor.name.endswith(".attn_q.weight")), None)
    if queries is None:
        return 0
    if type(heads) is not int or heads < 1 or not queries.shape or queries.shape[0] % (2 * heads):
        raise ValueError(f"{checkpoint.label} is damaged: {heads} heads do not fit {queries.name}")
    return queries.shape[0] // heads


def _gathered(matrices: Checkpoint, wanted: Wanted) -> list[Tensor]:
    tensors, used = [], set[str]()
    for name, (shape, placement) in wanted.items():
        if all(part.name in matrices for part in placement.parts):
            used.update(part.name for part in placement.parts)
            tensors.append(_tensor(name, shape, placement, matrices))
    return tensors + [tensor for tensor in matrices.tensors if tensor.name not in used]


def _tensor(name: str, shape: tuple[int, ...], placement: Placement, matrices: Checkpoint) -> Tensor:
    sources, flat = [matrices[part.name] for part in placement.parts], is_flat(name, shape)
    sources = [source.reshaped(math.prod(source.shape)) for source in sources] if flat else sources
    rows = math.prod(shape) if flat else shape[0]
    for source, part in zip(sources, placement.parts, strict=True):
        is_whole = len(part.rows) == rows and GGUF_FILE.role(part.name) is not Role.EXPERT
        fits = source.shape[0] == rows if is_whole else part.first + len(part.rows) <= source.shape[0]
        if not fits or source.shape[1:] != (() if flat else shape[1:]) or rows % (placement.head or 1):
            raise ValueError(f"{name} has the shape {shape}, but {part.name} of {matrices.label} has {source.shape}")
    is_changed = (placement.offset, placement.factor) != (0, 1)
    dtype = sources[0].dtype if len({source.dtype for source in sources}) == 1 and not is_changed else "float32"

    def values(source: Tensor, start: int, stop: int) -> NDArray[Any]:
        array = source.rows(start, stop)
        data = array.data if array.dtype == dtype else array.converted(np.float32)
        return data / np.float32(placement.factor) - np.float32(placement.offset) if is_changed else data

    def read_rows(start: int, stop: int) -> Array:
        if flat:
            return Array(_rows(placement, sources, values, 0, rows).reshape(shape)[start:stop], dtype)
        return Array(_rows(placement, sources, values, start, stop), dtype)

    tensor, encoding = tensor_by_rows(name, shape, dtype, read_rows), sources[0].encoding
    if encoding is None or not encoding.scheme.format._is_ggml or any(each.encoding != encoding for each in sources):
        return tensor
    return tensor._replace(read_codes=partial(_read_codes, placement, sources))


def _read_codes(placement: Placement, sources: list[Tensor], start: int, stop: int) -> Quantized:
    codes = _rows(placement, sources, lambda source, *bounds: source.read_codes(*bounds).codes, start, stop)
    assert sources[0].encoding is not None
    shape, scales = (stop - start, sources[0].shape[1]), np.empty((stop - start, 0), np.float16)
    return Quantized(codes, scales, shape=shape, scheme=sources[0].encoding.scheme)


def _rows(
    placement: Placement, sources: list[Tensor], read: Callable[[Any, int, int], NDArray[Any]], start: int, stop: int
) -> NDArray[Any]:
    head = placement.head or 1
    first, last = start - start % head, stop + -stop % head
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

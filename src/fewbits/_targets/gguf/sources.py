"""The two kinds of model that a GGUF is written from: another GGUF, and a transformers checkpoint."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import gguf
import numpy as np

from fewbits._architectures import Architecture, InGguf, in_layer, layer_of
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf.header import read_header
from fewbits._checkpoints.files.gguf.hyperparameters import Hyperparameters
from fewbits._checkpoints.files.gguf.placement import (
    Part,
    Placement,
    is_flat,
    placements,
    row_count,
)
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.matrices import as_matrices
from fewbits._checkpoints.tensor import Tensor
from fewbits._targets.gguf.header import packed_keys
from fewbits._targets.gguf.needs_converter import check_family_is_ours
from fewbits._targets.gguf.origin import describe_origin
from fewbits._targets.gguf.side_settings import describe_sampling, pooling_of
from fewbits._targets.gguf.tokenizer import describe_tokenizer
from fewbits._targets.gguf.unused_tensors import drop_unused
from fewbits._targets.model import ConfigMismatchError

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
#: Keys that describe a file, and not its model.
_OF_THE_FILE = (
    *("split.", "quantize.imatrix.", "general.tensor_extra.", "fewbits."),
    *("general.alignment", "general.file_type", "general.quantization_version"),
)


class Conversion(NamedTuple):
    """All that a GGUF of a model will hold, whatever its tensors' types."""

    #: The tensors to write, as matrices and vectors, and where they go.
    matrices: Checkpoint
    placements: dict[str, Placement]
    #: The file's tensors in order, and those of them that are made from the configuration.
    shapes: dict[str, tuple[int, ...]]
    computed: dict[str, Any]
    keys: dict[str, bytes]
    #: The values of those keys that are short.
    metadata: dict[str, Any]
    notes: list[str]


def from_gguf(source: Checkpoint) -> Conversion:
    metadata, keys, places = read_header(source.files[0], source.label)
    if metadata.get("general.type", "model") in ("imatrix", "adapter") or "general.architecture" not in metadata:
        kind = metadata.get("general.type", "file without an architecture")
        raise ValueError(f"{source.label} is not a model: it is a GGUF {kind}")
    matrices = read_gguf(source.files[0], source.label, True)
    whole = {t.name: Placement((Part(t.name, 0, range(row_count(t))),)) for t in matrices.tensors}
    kept = {name: content for name, content in keys.items() if not name.startswith(_OF_THE_FILE)}
    return Conversion(matrices, whole, {name: places[name].shape for name in matrices}, {}, kept, metadata, [])


def check_convertible(source: Checkpoint) -> None:
    """Refuse what config.json alone shows. A hub model is checked so before its weights are downloaded."""
    metadata_from_config(source)


def metadata_from_config(source: Checkpoint) -> dict[str, Any]:
    model = Hyperparameters(source.config, _family_of(source, source.architecture))
    writer = gguf.GGUFWriter(None, model.architecture)
    model.describe(writer)
    return {key: each.value for key, each in writer.kv_data[0].items()}


def from_transformers(source: Checkpoint, architecture: Architecture) -> Conversion:
    family = _family_of(source, architecture)
    model = Hyperparameters(source.config, family)
    matrices = as_matrices(source, architecture)
    writer = gguf.GGUFWriter(None, model.architecture)
    computed = model.describe(writer)
    shapes = model.shapes()
    found = placements(matrices, architecture, family, model.head, model.query_factor)
    notes = drop_unused(matrices, architecture, model, found, shapes)
    pooling = pooling_of(source)
    if model.settings.get("tie_word_embeddings"):
        _tie_head(matrices, found, shapes, family.ties_head)
    elif family.ties_head and (pooling or _is_base_model(source)) and not _holders_of(_HEAD, found):
        del shapes[_HEAD]  # It gives embeddings, and no logits.
    _check_shapes(matrices, found, shapes)
    if pooling is not None:
        writer.add_pooling_type(pooling)

    safe_name, tokenizer_notes = describe_tokenizer(writer, source, model.vocabulary)
    notes += tokenizer_notes
    notes += describe_origin(writer, source, safe_name, shapes, model.experts)
    describe_sampling(writer, source)
    written = matrices.view(_only, frozenset(found))
    shapes = {name: values.shape for name, values in computed.items()} | shapes
    metadata = {key: each.value for key, each in writer.kv_data[0].items()}
    return Conversion(written, found, shapes, computed, packed_keys(writer), metadata, model.notes + notes)


def _family_of(source: Checkpoint, architecture: Architecture) -> InGguf:
    check_family_is_ours(source)
    assert architecture.gguf is not None
    return architecture.gguf


def _is_base_model(source: Checkpoint) -> bool:
    classes = source.config.get("architectures")
    return isinstance(classes, list) and any(re.fullmatch(r"(?!.*LMHead).*Model", str(name)) for name in classes)


def _holders_of(gguf_name: str, found: dict[str, Placement]) -> list[str]:
    return [name for name, placement in found.items() if placement.parts[0].name == gguf_name]


def _tie_head(matrices: Checkpoint, found: dict[str, Placement], shapes: dict[str, Any], can_tie: bool) -> None:
    """As transformers does: either of the two stands for both, unless both are stored and differ."""
    ends = _holders_of(_EMBEDDING, found) + _holders_of(_HEAD, found)
    if not ends or (len(ends) == 2 and not _are_equal(*(matrices[name] for name in ends))):
        return
    rows = range(row_count(matrices[ends[0]]))
    copies = (_EMBEDDING,) if can_tie else (_EMBEDDING, _HEAD)
    found[ends[0]] = Placement(tuple(Part(name, 0, rows) for name in copies))
    for name in ends[1:]:
        del found[name]
    if can_tie:
        del shapes[_HEAD]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    def is_equal(slab: Any, start: int) -> bool:
        return np.array_equal(slab.converted(np.float32), second.rows_like(slab, start).converted(np.float32))

    return first.shape == second.shape and all(first.slabs().each(is_equal))


def _check_shapes(matrices: Checkpoint, found: dict[str, Placement], shapes: dict[str, tuple[int, ...]]) -> None:
    """The tensors must fill exactly those that the configuration describes."""
    filled = Counter[str]()
    owners: dict[str, str] = {}
    for name, placement in found.items():
        held = matrices[name].shape
        for part in placement.parts:
            shape = shapes[part.name]
            row = 1 if is_flat(part.name, shape) else shape[-1]
            is_too_long = (part.first + len(part.rows)) * row > math.prod(shape)
            if is_too_long or (1 if is_flat(name, held) else held[-1]) != row or len(held) > 2:
                raise ConfigMismatchError(f"config.json calls for {part.name} of shape {shape}, but {name} has {held}")
            filled[part.name] += len(part.rows) * row
            owners[part.name] = name
    for name, shape in shapes.items():
        if filled[name] != math.prod(shape):
            # A tensor that is lacking altogether is named after its like in the first layer.
            own = owners.get(name) or in_layer(owners.get(in_layer(name, 0), name), layer_of(name))
            held_now = f"{filled[name]:,} values for it" if filled[name] else "none"
            raise ConfigMismatchError(
                f"config.json calls for {own}, as {name} of shape {shape}; the checkpoint has {held_now}"
            )


def _only(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    return [tensor for tensor in checkpoint.tensors if tensor.name in names]

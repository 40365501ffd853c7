"""Between transformers' names and order of rows, and GGUF's. The names come from the gguf package's own maps."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
from numpy.typing import NDArray

from fewbits._architectures import FAMILIES, InGguf
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


def gguf_names(architecture: str, names: Iterable[str]) -> dict[str, str]:
    """GGUF's name for each of transformers' names that has one."""
    first_layer, found = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], 1), {}
    for name in names:
        if theirs := first_layer.get_name(_in_layer("0", name), (".weight", ".bias")):
            found[name] = _in_layer(_layer_of(name), theirs)
    return found


def with_names_of(checkpoint: Checkpoint, names: Iterable[str]) -> Checkpoint:
    """A GGUF under those of transformers' `names` that it has, and in its order of rows."""
    architecture = str((checkpoint.gguf or {}).get("general.architecture"))
    family = next((each.gguf for each in FAMILIES if each.gguf and each.gguf.architecture == architecture), None)
    if family is None:
        note = f"The names of a GGUF of the architecture {architecture} are not mapped: pair them with --name."
        return replace(checkpoint, notes=[*checkpoint.notes, note])
    first_layer = gguf_names(architecture, {_in_layer("0", name): None for name in names})
    return checkpoint.view(_renamed, family, {theirs: ours for ours, theirs in first_layer.items()})


def is_permuted(family: InGguf, gguf_name: str) -> bool:
    return family.permutes_rotary and re.search(r"\.attn_[qk]\.(weight|bias)$", gguf_name) is not None


def permuted(rows: NDArray[Any], head: int, *, to_gguf: bool) -> NDArray[Any]:
    """A rotary pair is rows j and j + head / 2 in transformers, and neighbours in llama.cpp's Llama."""
    pairs = (2, head // 2) if to_gguf else (head // 2, 2)
    return rows.reshape(-1, *pairs, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _renamed(checkpoint: Checkpoint, family: InGguf, first_layer: Mapping[str, str]) -> list[Tensor]:
    tensors = []
    for tensor in checkpoint.tensors:
        ours = first_layer.get(_in_layer("0", tensor.name))
        name = _in_layer(_layer_of(tensor.name), ours) if ours else tensor.name
        if ours and is_permuted(family, tensor.name):
            read_rows = partial(_rows_in_order, tensor, _head_size(checkpoint, family, tensor))
            tensor = tensor_by_rows(name, tensor.shape, tensor.dtype, read_rows)
        tensors.append(tensor._replace(name=name))
    return tensors


def _head_size(checkpoint: Checkpoint, family: InGguf, tensor: Tensor) -> int:
    metadata, key = checkpoint.gguf or {}, f"{family.architecture}.attention.head_count"
    heads = metadata.get(f"{key}_kv", metadata.get(key)) if ".attn_k." in tensor.name else metadata.get(key)
    rows = tensor.shape[0] if tensor.shape else 0
    if type(heads) is not int or heads < 1 or not rows or rows % (2 * heads):
        raise ValueError(f"{checkpoint.label} is damaged: {heads} heads do not fit {tensor.name}")
    return rows // heads


def _rows_in_order(tensor: Tensor, head: int, start: int, stop: int) -> Array:
    first = start - start % head
    array = tensor.rows(first, stop + -stop % head)
    return array._replace(data=permuted(array.data, head, to_gguf=False)[start - first : stop - first])


def _layer_of(name: str) -> str:
    return match[0] if (match := _LAYER.search(name)) else ""


def _in_layer(layer: str, name: str) -> str:
    return _LAYER.sub(layer, name, count=1)

"""Rows that only pad a vocabulary. llama.cpp's converter cuts them from Gemma's embedding."""

from functools import partial

import numpy as np

from fewbits._architectures import Role, is_per_layer_embedding, is_position_table
from fewbits._arrays import Array
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.tensor import tensor_by_rows


def cut_like(model: Checkpoint, file: Checkpoint) -> Checkpoint:
    """Cut a model's embedding and head to a GGUF's vocabulary. The tokenizers show any token that is lost."""
    embedding = _embedding(model)
    kept = file.get("token_embd.weight")
    if embedding is None or kept is None or not _is_cut_from(kept, embedding):
        return model
    return model.view(_cut, embedding.shape, kept.shape[0])


def padded_like(tensor: Tensor, model: Checkpoint) -> Tensor:
    """Give a cut embedding or head the model's own padding again, so that the model can run with it."""
    if not _is_end(tensor, model) or (whole := model.get(tensor.name) or _embedding(model)) is None:
        return tensor
    if not _is_cut_from(tensor, whole):
        return tensor
    return tensor_by_rows(tensor.name, whole.shape, "float32", partial(_padded_rows, tensor, whole))


def _embedding(model: Checkpoint) -> Tensor | None:
    tables = [t for t in model.tensors if _is_end(t, model) and model.architecture.role(t.name) is Role.EMBEDDING]
    return max(tables, key=lambda table: table.shape, default=None)


def _is_end(tensor: Tensor, model: Checkpoint) -> bool:
    is_for_tokens = len(tensor.shape) == 2 and not (
        is_position_table(tensor.name) or is_per_layer_embedding(tensor.name)
    )
    return is_for_tokens and model.architecture.role(tensor.name) in (Role.EMBEDDING, Role.HEAD)


def _is_cut_from(tensor: Tensor, whole: Tensor) -> bool:
    return tensor.shape[1:] == whole.shape[1:] and tensor.shape < whole.shape


def _cut(model: Checkpoint, shape: tuple[int, int], rows: int) -> list[Tensor]:
    return [
        tensor_by_rows(tensor.name, (rows, shape[1]), tensor.dtype, tensor.rows)
        if tensor.shape == shape and _is_end(tensor, model)
        else tensor
        for tensor in model.tensors
    ]


def _padded_rows(tensor: Tensor, whole: Tensor, start: int, stop: int) -> Array:
    values = np.array(whole.rows(start, stop).converted(np.float32))
    if (end := min(stop, tensor.shape[0])) > start:
        values[: end - start] = tensor.rows(start, end).converted(np.float32)
    return Array(values, "float32")

"""The size of a checkpoint as it is stored."""

import math

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.header import type_bytes


def file_bytes(checkpoint: Checkpoint) -> int | None:
    """Add up the files that hold its tensors. Arrays in memory have none, and an ONNX model may have unlisted ones."""
    if not checkpoint.files or checkpoint.files[0].suffix.lower() == ".onnx":
        return None
    return sum(file.stat().st_size for file in checkpoint.files)


def bits_per_value(checkpoint: Checkpoint) -> float | None:
    """A GGUF's vocabulary does not count, as in llama.cpp's bits per weight."""
    stored = file_bytes(checkpoint)
    if checkpoint.gguf is not None:
        stored = sum(type_bytes(tensor.shape, checkpoint.gguf_types[tensor.name]) for tensor in checkpoint.tensors)
    values = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors)
    return 8 * stored / values if stored and values else None

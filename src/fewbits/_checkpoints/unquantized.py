"""A quantized release, such as FP8 or MXFP4, as the plain model that transformers would dequantize it to."""

import math
from dataclasses import replace

import numpy as np

from fewbits._arrays import FLOATS, Array, as_array, numpy_dtype
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.quantized_weights import may_be_codes, without_options
from fewbits._checkpoints.non_weights import RUNTIME_SCALE, RUNTIME_ZERO_POINT
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._words import first_few


def as_unquantized(checkpoint: Checkpoint) -> Checkpoint:
    """Give decoded weights the model's dtype, and drop activation and KV scales. Refuse what is not all decoded."""
    if not checkpoint.is_quantized:
        return checkpoint
    label = checkpoint.label
    dtype = _model_dtype(checkpoint)
    plain = checkpoint.view(_plain_tensors, dtype)
    is_foreign = checkpoint.gguf is not None or any(file.suffix.lower() == ".onnx" for file in checkpoint.files)
    if is_foreign:
        raise ValueError(f"{label} is already quantized; give the original model")
    undecoded = [tensor.name for tensor in plain.tensors if tensor.dtype.startswith("packed") or may_be_codes(tensor)]
    if causes := checkpoint.unknown_methods or undecoded:
        raise ValueError(
            f"{label} is already quantized, and fewbits cannot undo {first_few(list(causes), 2)}; "
            "give the original model"
        )

    notes = [
        *checkpoint.notes,
        f"The source's weights were decoded to {dtype} and are quantized again, so the two errors add up. "
        "Use the original model if there is one.",
    ]
    return replace(plain, config=without_options(checkpoint.config), notes=notes, is_quantized=False)


def _model_dtype(checkpoint: Checkpoint) -> str:
    """Return the config's dtype, or else that of the largest tensor that was never quantized."""
    candidates = []
    for section in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(section, dict):
            candidates += [section.get("dtype"), section.get("torch_dtype")]
    stored = [tensor for tensor in checkpoint.tensors if not _is_computed(tensor, checkpoint)]
    stored.sort(key=lambda tensor: -math.prod(tensor.shape))
    candidates += [tensor.dtype for tensor in stored]
    return next((str(dtype) for dtype in candidates if dtype in FLOATS), "bfloat16")


def _plain_tensors(checkpoint: Checkpoint, dtype: str) -> list[Tensor]:
    tensors = []
    for tensor in checkpoint.tensors:
        if RUNTIME_SCALE.search(tensor.name) or RUNTIME_ZERO_POINT.search(tensor.name):
            continue
        if _is_computed(tensor, checkpoint):
            tensor = _converted(tensor, dtype)
        tensors.append(tensor)
    return tensors


def _is_computed(tensor: Tensor, checkpoint: Checkpoint) -> bool:
    """Stored tensors are mapped or read whole; only a decoder computes rows."""
    return tensor.name in checkpoint.folded or (tensor.dtype == "float32" and tensor.read_rows is not None)


def _converted(tensor: Tensor, dtype: str) -> Tensor:
    def read_rows(start: int, stop: int) -> Array:
        with np.errstate(over="ignore"):  # An export refuses the infinity, by the tensor's name.
            return as_array(tensor.rows(start, stop).data.astype(numpy_dtype(dtype), copy=False), tensor.name)

    converted = tensor_by_rows(tensor.name, tensor.shape, dtype, read_rows)
    return converted if tensor.can_be_cut else converted._replace(read_rows=None)

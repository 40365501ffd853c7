"""A quantized release, such as FP8 or MXFP4, as the plain model that transformers would dequantize it to."""

import math
import re
from dataclasses import replace

import numpy as np

from fewbits._arrays import FLOATS, Array, as_array, numpy_dtype
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.compressed_tensors.read import may_be_codes, options_in, without_options
from fewbits._checkpoints.non_weights import RUNTIME_SCALE
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

_RUNTIME_ZERO_POINT = re.compile(r"\.(output|[qkv])_zero_point$")


def as_unquantized(checkpoint: Checkpoint) -> Checkpoint:
    """Decoded weights take the model's dtype, and activation and KV scales go. Refuses what is not wholly decoded."""
    if not checkpoint.is_quantized:
        return checkpoint
    label, dtype = checkpoint.label, _model_dtype(checkpoint)
    plain = checkpoint.view(_plain_tensors, dtype)
    is_foreign = checkpoint.gguf is not None or any(file.suffix.lower() == ".onnx" for file in checkpoint.files)
    has_codes = any(tensor.dtype.startswith("packed") or may_be_codes(tensor) for tensor in plain.tensors)
    # Rotated weights may be right only with a transform that the runtime applies to their inputs.
    if is_foreign or has_codes or options_in(checkpoint.config).get("transform_config"):
        raise ValueError(f"{label} is already quantized; give the original model")

    notes = [
        *checkpoint.notes,
        f"The source's weights were decoded to {dtype} and are quantized again, so the two errors add up. "
        "Use the original model if there is one.",
    ]
    return replace(plain, config=without_options(checkpoint.config), notes=notes, is_quantized=False)


def _model_dtype(checkpoint: Checkpoint) -> str:
    """The config's, or else that of the largest tensor that was never quantized."""
    sections = [each for each in (checkpoint.config, checkpoint.config.get("text_config")) if isinstance(each, dict)]
    stated = [section.get(key) for section in sections for key in ("dtype", "torch_dtype")]
    stored = sorted((t for t in checkpoint.tensors if not _is_decoded(t)), key=lambda t: -math.prod(t.shape))
    return next((str(dtype) for dtype in (*stated, *(t.dtype for t in stored)) if dtype in FLOATS), "bfloat16")


def _plain_tensors(checkpoint: Checkpoint, dtype: str) -> list[Tensor]:
    return [
        _converted(tensor, dtype) if _is_decoded(tensor) else tensor
        for tensor in checkpoint.tensors
        if not (RUNTIME_SCALE.search(tensor.name) or _RUNTIME_ZERO_POINT.search(tensor.name))
    ]


def _is_decoded(tensor: Tensor) -> bool:
    """Stored tensors are mapped or read whole; only a decoder computes rows."""
    return tensor.dtype == "float32" and tensor.read_rows is not None


def _converted(tensor: Tensor, dtype: str) -> Tensor:
    def read_rows(start: int, stop: int) -> Array:
        with np.errstate(over="ignore"):  # An export refuses the infinity, by the tensor's name.
            return as_array(tensor.rows(start, stop).data.astype(numpy_dtype(dtype), copy=False), tensor.name)

    return tensor_by_rows(tensor.name, tensor.shape, dtype, read_rows)

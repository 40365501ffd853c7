"""Which axis of a weight meets the layer's input. A file does not say, so this goes by names and shapes."""

import re
from collections.abc import Sequence

from fewbits._ops.options import checked_axis
from fewbits._sources import Checkpoint, Tensor

#: GPT-2 and its relatives store these as [in, out]. Other models use the same names for [out, in].
_GPT2_WEIGHT = re.compile(r"(?:^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")
_GPT2_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_TRANSPOSED_CONVOLUTION = re.compile(r"deconv|conv_?tr|transposed?_?conv", re.IGNORECASE)
#: Past this, a last axis is taken for features rather than for a kernel's width.
_WIDEST_KERNEL = {3: 15, 4: 32, 5: 32}


def input_axes(checkpoint: Checkpoint, tensors: Sequence[Tensor], given: int | None) -> list[int | None]:
    """For each tensor an axis, or None for all axes but the first, taken as one. A `given` axis overrides."""
    if given is not None:
        return [_given_axis(tensor, given) for tensor in tensors]
    is_gpt2 = checkpoint.config.get("model_type") in _GPT2_TYPES or any(map(_widens_rightward, checkpoint.tensors))
    return [_input_axis(tensor, is_gpt2) for tensor in tensors]


def _given_axis(tensor: Tensor, axis: int) -> int:
    try:
        return checked_axis(axis, len(tensor.shape))
    except ValueError as error:
        raise ValueError(f"{tensor.name}: {error}") from None


def _input_axis(tensor: Tensor, is_gpt2: bool) -> int | None:
    name, shape = tensor.name, tensor.shape
    if len(shape) == 2 and is_gpt2 and _GPT2_WEIGHT.search(name):
        return 0
    if len(shape) < 3 or "expert" in name:
        return max(0, len(shape) - 1)
    if "conv" not in name.lower() and shape[-1] > _WIDEST_KERNEL.get(len(shape), 0):
        return len(shape) - 1
    if _TRANSPOSED_CONVOLUTION.search(name):
        return 0
    # With one input channel, as in a depthwise convolution, an output sums over the kernel's window alone.
    return 1 if shape[1] > 1 else None


def _widens_rightward(tensor: Tensor) -> bool:
    """Whether a layer that has more outputs than inputs keeps them on its second axis."""
    match = _GPT2_WEIGHT.search(tensor.name)
    if match is None or len(tensor.shape) != 2:
        return False
    rows, columns = tensor.shape
    return rows > columns if "mlp.c_proj" in tensor.name else match[1] in ("c_attn", "c_fc") and columns > rows

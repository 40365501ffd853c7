"""Which axis of a weight meets the layer's input. Few files say, so this goes by names and shapes."""

import re
from collections.abc import Sequence

from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._ops.options import checked_axis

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
    inputs_first = _experts_keep_inputs_first(checkpoint)
    return [_input_axis(tensor, is_gpt2, inputs_first) for tensor in tensors]


def _given_axis(tensor: Tensor, axis: int) -> int:
    try:
        return checked_axis(axis, len(tensor.shape))
    except ValueError as error:
        raise ValueError(f"{tensor.name}: {error}") from None


def _input_axis(tensor: Tensor, is_gpt2: bool, inputs_first: bool) -> int | None:
    name, shape = tensor.name, tensor.shape
    if tensor.input_axis is not None and len(shape) > 1:
        return tensor.input_axis % len(shape)
    if len(shape) == 3 and inputs_first and "expert" in name:
        return 1
    if len(shape) == 2 and is_gpt2 and _GPT2_WEIGHT.search(name):
        return 0
    if len(shape) < 3 or "expert" in name or "_exps" in name:
        return max(0, len(shape) - 1)
    if "conv" not in name.lower() and shape[-1] > _WIDEST_KERNEL.get(len(shape), 0):
        return len(shape) - 1
    if _TRANSPOSED_CONVOLUTION.search(name):
        return 0
    # With one input channel, as in a depthwise convolution, an output sums over the kernel's window alone.
    return 1 if shape[1] > 1 else None


def _experts_keep_inputs_first(checkpoint: Checkpoint) -> bool:
    """Stacked experts are [experts, in, out] in gpt-oss and Llama 4, and [experts, out, in] in most others."""
    stacks = {t.name.rpartition(".experts.")[2]: t.shape for t in checkpoint.tensors if len(t.shape) == 3}
    widening, narrowing = stacks.get("gate_up_proj"), stacks.get("down_proj")
    if widening and narrowing:
        return widening[1:] == (narrowing[2], 2 * narrowing[1])
    return checkpoint.config.get("model_type") in ("gpt_oss", "llama4", "llama4_text")


def _widens_rightward(tensor: Tensor) -> bool:
    """Whether a layer that has more outputs than inputs keeps them on its second axis."""
    match = _GPT2_WEIGHT.search(tensor.name)
    if match is None or len(tensor.shape) != 2:
        return False
    rows, columns = tensor.shape
    return rows > columns if "mlp.c_proj" in tensor.name else match[1] in ("c_attn", "c_fc") and columns > rows

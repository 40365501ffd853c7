"""Which axis of a weight meets the layer's input. Few files say, so this goes by names and shapes."""

import re
from collections.abc import Sequence

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._ops.options import checked_axis

_TRANSPOSED_CONVOLUTION = re.compile(r"deconv|conv_?tr|transposed?_?conv", re.IGNORECASE)
#: Past this, a last axis is taken for features rather than for a kernel's width.
_WIDEST_KERNEL = {3: 15, 4: 32, 5: 32}


def input_axes(checkpoint: Checkpoint, tensors: Sequence[Tensor], given: int | None) -> list[int | None]:
    """Return each tensor's axis, or None for all axes but the first, taken as one. A `given` axis overrides."""
    if given is not None:
        return [_given_axis(tensor, given) for tensor in tensors]
    return [_input_axis(tensor, checkpoint.architecture) for tensor in tensors]


def _given_axis(tensor: Tensor, axis: int) -> int:
    try:
        return checked_axis(axis, len(tensor.shape))
    except ValueError as error:
        raise ValueError(f"{tensor.name}: {error}") from None


def _input_axis(tensor: Tensor, architecture: Architecture) -> int | None:
    name = tensor.name
    shape = tensor.shape
    if tensor.input_axis is not None and len(shape) > 1:
        return tensor.input_axis % len(shape)
    if len(shape) in (2, 3) and architecture.is_transposed(name):
        return len(shape) - 2
    if len(shape) < 3 or architecture.role(name) is Role.EXPERT:
        return max(0, len(shape) - 1)
    if "conv" not in name.lower() and shape[-1] > _WIDEST_KERNEL.get(len(shape), 0):
        return len(shape) - 1
    if _TRANSPOSED_CONVOLUTION.search(name):
        return 0
    # With one input channel, as in a depthwise convolution, an output sums over the kernel's window alone.
    return 1 if shape[1] > 1 else None

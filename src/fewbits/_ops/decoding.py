"""Dequantizing whatever a model or a state dict holds: a `Quantized`, or a quantized, nested or sparse tensor."""

import sys
from typing import Any

from fewbits._arrays import is_tensor
from fewbits._ops.quantize import dequantize
from fewbits._ops.quantized import Quantized


def decoded(value: Any) -> tuple[Any, float | None]:
    """Return a plain array or CPU tensor, and the scale if `value` was one of torch's quantized tensors."""
    if isinstance(value, Quantized):
        return dequantize(value, dtype="float64" if value._dtype == "float64" else "float32"), None
    if not is_tensor(value):
        return value, None
    torch, scale = sys.modules["torch"], None
    if value.is_quantized:
        is_per_tensor = value.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric)
        # Of several scales, visq takes the first.
        scale = value.q_scale() if is_per_tensor else float(value.q_per_channel_scales()[0])
        value = value.dequantize()
    elif value.is_nested:
        value = torch.nested.to_padded_tensor(value, 0.0)
    elif type(value).dequantize is not torch.Tensor.dequantize:  # A subclass, such as torchao's.
        value = value.dequantize()
    elif value.layout != torch.strided:
        value = value.to_dense()
    return value if value.is_cpu or value.is_meta else value.cpu(), scale

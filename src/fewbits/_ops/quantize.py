"""The public `quantize`, `dequantize` and `fake_quantize`."""

from typing import Any

from fewbits._arrays import is_compiling, is_tensor
from fewbits._formats import Scheme
from fewbits._ops.eager import quantize as eager
from fewbits._ops.quantized import Quantized


def quantize(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Quantize a NumPy array or torch tensor, in blocks along `axis`.

    Each value is rounded once, and overflow saturates. A block that holds NaN or an infinity decodes to NaN.

    Args:
        x: float64, float32, float16 or bfloat16, of any shape and strides. It is not changed.
        scheme: such as "mxfp4" or "nvfp4:scale=search".
        importance: for `scale=search`, the weight of each squared error: one for each index along `axis`, or an
            array that broadcasts to `x`.
        tensor_scale: for nvfp4, the multiplier to use instead of the largest finite magnitude / 2688.
        seed: for stochastic schemes. By default fresh entropy, or torch's generator for a tensor.
        out: an earlier result with the same scheme, shape and axis, to fill again and return.
    """
    if is_compiling() and is_tensor(x):
        from fewbits._ops import custom_ops

        return custom_ops.quantize(x, scheme, axis, importance, tensor_scale, seed, out)
    return eager.quantize(x, scheme, axis, importance, tensor_scale, seed, out)


def dequantize(q: Quantized, *, dtype: Any = None, out: Any = None) -> Any:
    """Decode to an array of the original's shape and kind. Values are rounded once, and saturate at the dtype's range.

    Args:
        dtype: float64, float32, float16 or bfloat16. By default `out`'s, or else the original's.
        out: the array to fill and return.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize takes what quantize returns, not {type(q).__name__}")
    if q._is_torch and is_compiling():
        from fewbits._ops import custom_ops

        return custom_ops.dequantize(q, dtype, out)
    return eager.dequantize(q, dtype, out)


def fake_quantize(
    x: Any,
    scheme: str | Scheme,
    *,
    axis: int = -1,
    importance: Any = None,
    tensor_scale: Any = None,
    seed: int | None = None,
    out: Any = None,
) -> Any:
    """`dequantize(quantize(x, ...))` in one pass. In torch, the gradient passes straight through.

    The options are `quantize`'s. `out` is an array like `x`, and may be `x` itself.
    """
    if is_compiling() and is_tensor(x):
        from fewbits._ops import custom_ops

        return custom_ops.fake_quantize(x, scheme, axis, importance, tensor_scale, seed, out)
    return eager.fake_quantize(x, scheme, axis, importance, tensor_scale, seed, out)

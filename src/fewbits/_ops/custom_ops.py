"""The array functions as torch custom operators, for `torch.compile`. Eager calls never come here.

Compiled code cannot look inside a `Scheme`, so schemes are passed as strings.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from fewbits._arrays import float_name
from fewbits._formats import as_scheme
from fewbits._ops.eager import quantize as eager
from fewbits._ops.eager.losses import plain_gradients, plain_loss
from fewbits._ops.eager.searchsorted import searchsorted as eager_searchsorted
from fewbits._ops.loss_autograd import loss_backward, remember_loss
from fewbits._ops.options import checked_axis
from fewbits._ops.quantized import Quantized, layout_of


def quantize(x: Tensor, scheme: Any, axis: int, importance: Any, tensor_scale: Any, seed: Any, out: Any) -> Quantized:
    if out is not None:
        raise ValueError("quantize takes no out inside torch.compile, which reuses memory by itself")
    options = _options(x, scheme, axis, importance, tensor_scale, seed)
    multiplier, *parts = _quantize(x.detach(), *options)
    described = tuple(x.shape), axis % max(1, x.ndim), _name_of(x.dtype), options[0]
    return object.__new__(Quantized)._fill(parts, multiplier, *described, True)


def dequantize(q: Quantized, dtype: Any, out: Tensor | None) -> Tensor:
    name = _name_of(dtype if dtype is not None else q._dtype if out is None else out.dtype)
    multiplier = torch.as_tensor(q._tensor_scale, dtype=torch.float32)
    parts = [torch.as_tensor(part) for part in q._parts]
    return _into(out, _dequantize(parts, multiplier, list(q._shape), q._axis, name, str(q._scheme)))


def fake_quantize(x: Tensor, scheme: Any, axis: int, importance: Any, tensor_scale: Any, seed: Any, out: Any) -> Tensor:
    return _into(out, _fake_quantize(x, *_options(x, scheme, axis, importance, tensor_scale, seed)))


def searchsorted(boundaries: Tensor, values: Any, right: bool, sorter: Any, out_int32: bool, out: Any) -> Tensor:
    if not isinstance(values, Tensor):
        floats = boundaries.dtype if boundaries.is_floating_point() else torch.float64
        values = torch.tensor(
            values, dtype=floats if isinstance(values, float) else torch.int64, device=boundaries.device
        )
    return _into(out, _searchsorted(boundaries.detach(), values.detach(), right, sorter, out_int32))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
        raise ValueError("out must have the result's shape and dtype")
    return result if out is None else out.copy_(result)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _resolved(spelling: str) -> str:
    return str(as_scheme(spelling))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(dtype: Any) -> str:
    return float_name(dtype)


def _options(
    x: Tensor, scheme: Any, axis: int, importance: Any, tensor_scale: Any, seed: int | None
) -> tuple[Any, ...]:
    spelling = _resolved(str(scheme))
    importance = None if importance is None else torch.as_tensor(importance, device=x.device).detach()
    tensor_scale = None if tensor_scale is None else torch.as_tensor(tensor_scale, dtype=torch.float64).detach()
    if seed is not None:
        if not 0 <= seed < 1 << 64:
            raise ValueError("the seed must be from 0 to 2**64 - 1")
        return spelling, axis, importance, tensor_scale, torch.tensor(seed if seed < 1 << 63 else seed - (1 << 64))
    # Drawn in the graph, so that the compiler knows that two calls differ.
    drawn = torch.randint(0, 1 << 62, ()) if "stochastic" in spelling else None
    return spelling, axis, importance, tensor_scale, drawn


def _unsigned(seed: Tensor | None) -> int | None:
    return None if seed is None else int(seed) % (1 << 64)


@custom_op("fewbits::quantize", mutates_args=())
def _quantize(
    x: Tensor, scheme: str, axis: int, importance: Tensor | None, tensor_scale: Tensor | None, seed: Tensor | None
) -> list[Tensor]:
    q = eager.quantize(x, scheme, axis, importance, tensor_scale, _unsigned(seed), None)
    parts = [part for part in (q.codes, q.scales, q.zero_points) if part is not None]
    return [x.new_ones((), dtype=torch.float32) if q.tensor_scale is None else q.tensor_scale, *parts]


@_quantize.register_fake
def _(x: Tensor, scheme: str, axis: int, *_: Any) -> list[Tensor]:
    layout = layout_of.__wrapped__(tuple(x.shape), checked_axis(axis, x.ndim), as_scheme(scheme))
    scales = x.new_empty(layout.scales_shape, dtype=getattr(torch, layout.scales_dtype))
    parts = [x.new_empty((), dtype=torch.float32), x.new_empty(layout.codes_shape, dtype=torch.uint8), scales]
    return [*parts, torch.empty_like(scales, dtype=torch.uint8)] if layout.has_zero_points else parts


@custom_op("fewbits::dequantize", mutates_args=())
def _dequantize(
    parts: list[Tensor], multiplier: Tensor, shape: list[int], axis: int, dtype: str, scheme: str
) -> Tensor:
    q = Quantized.__new__(Quantized)._fill(
        parts, multiplier.to(parts[0].device), tuple(shape), axis, dtype, scheme, True
    )
    return eager.dequantize(q, None, None)  # type: ignore[no-any-return]


@_dequantize.register_fake
def _(parts: list[Tensor], multiplier: Tensor, shape: list[int], axis: int, dtype: str, scheme: str) -> Tensor:
    return parts[0].new_empty(shape, dtype=getattr(torch, dtype))


@custom_op("fewbits::fake_quantize", mutates_args=())
def _fake_quantize(
    x: Tensor, scheme: str, axis: int, importance: Tensor | None, tensor_scale: Tensor | None, seed: Tensor | None
) -> Tensor:
    return eager.fake_quantize(x.detach(), scheme, axis, importance, tensor_scale, _unsigned(seed), None)  # type: ignore[no-any-return]


_fake_quantize.register_fake(lambda x, *_: x.new_empty(x.shape))
_fake_quantize.register_autograd(lambda context, gradient: (gradient, None, None, None, None, None))


@custom_op("fewbits::searchsorted", mutates_args=())
def _searchsorted(boundaries: Tensor, values: Tensor, right: bool, sorter: Tensor | None, out_int32: bool) -> Tensor:
    return eager_searchsorted(boundaries, values, right, sorter, out_int32, None)  # type: ignore[no-any-return]


@_searchsorted.register_fake
def _(boundaries: Tensor, values: Tensor, right: bool, sorter: Tensor | None, out_int32: bool) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int32 if out_int32 else torch.int64)


@custom_op("fewbits::loss", mutates_args=())
def loss(input: Tensor, target: Tensor, reduction: str, knee: float, is_huber: bool) -> Tensor:
    return plain_loss(input, target, reduction, knee, is_huber)  # type: ignore[no-any-return]


@custom_op("fewbits::loss_gradients", mutates_args=())
def _loss_gradients(
    upstream: Tensor, input: Tensor, target: Tensor, reduction: str, knee: float, is_huber: bool, wanted: list[bool]
) -> list[Tensor]:
    return plain_gradients(upstream, input, target, reduction, knee, is_huber, wanted)


loss.register_fake(lambda input, target, reduction, *_: input.new_empty(input.shape if reduction == "none" else ()))
loss.register_autograd(partial(loss_backward, _loss_gradients), setup_context=remember_loss)
_loss_gradients.register_fake(lambda _, input, *rest: [input.new_empty(input.shape) for wanted in rest[-1] if wanted])

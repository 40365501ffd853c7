"""The forward and backward passes of the smooth-L1 and Huber losses."""

import math
from typing import Any

from fewbits._kernels.arithmetic.curves import curve_of
from fewbits._ops.backends import Backend, backend_for


def plain_loss(input: Any, target: Any, reduction: str, knee: float, is_huber: bool) -> Any:
    """Compute the loss of operands of one shape, dtype and kind. No gradient is recorded."""
    if (backend := backend_for(input, target)).repeated:
        return backend.repeated(_loss, (input, target), backend, reduction, knee, is_huber)
    return _loss(input, target, backend, reduction, knee, is_huber)


def _loss(input: Any, target: Any, backend: Backend, reduction: str, knee: float, is_huber: bool) -> Any:
    curve = curve_of(knee, is_huber)
    (first, dtype, is_torch), second = backend.view(input, "input"), backend.view(target, "target").data
    if reduction == "none":
        backend.elementwise_loss(first, second, dtype, curve, result := backend.empty(first.shape, dtype))
        return backend.for_caller(result, dtype, is_torch)
    divisor = math.prod(first.shape) if reduction == "mean" else 1
    loss = backend.for_caller(backend.reduced_loss(first, second, dtype, curve, divisor), dtype, is_torch)
    return loss if is_torch else loss[()]


def plain_gradients(
    upstream: Any, input: Any, target: Any, reduction: str, knee: float, is_huber: bool, wanted: list[bool]
) -> list[Any]:
    """Return the gradients that are `wanted`: of the input, and then of the target."""
    backend, options = backend_for(input, target, upstream), (reduction, knee, is_huber, tuple(wanted))
    if backend.repeated:
        return backend.repeated(_gradients, (upstream, input, target), backend, *options)  # type: ignore[no-any-return]
    return _gradients(upstream, input, target, backend, *options)


def _gradients(
    upstream: Any,
    input: Any,
    target: Any,
    backend: Backend,
    reduction: str,
    knee: float,
    is_huber: bool,
    wanted: tuple[bool, ...],
) -> list[Any]:
    (first, dtype, _), second = backend.view(input, "input"), backend.view(target, "target").data
    divisor = None if reduction == "none" else math.prod(first.shape) if reduction == "mean" else 1
    for_first, for_second = (backend.empty(first.shape, dtype) if is_wanted else None for is_wanted in wanted)
    backend.loss_gradients(first, second, dtype, curve_of(knee, is_huber), upstream, divisor, (for_first, for_second))
    return [backend.for_caller(result, dtype, True) for result in (for_first, for_second) if result is not None]

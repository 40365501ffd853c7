"""Autocast for processors without bfloat16: a model's large products, and their gradients, are taken in int16."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fewbits._ops.products import is_faster_in_int16, product

_active_mode: ContextVar[Any] = ContextVar("active_mode", default=None)


@contextmanager
def int16_autocast(*, enabled: bool) -> Iterator[None]:
    """The innermost use decides, as with `torch.autocast`."""
    with ExitStack() as stack:
        if outer := _active_mode.get():
            # A mode slows every small call of torch's down, so it is left, and not merely told to do nothing.
            outer.__exit__(None, None, None)
            stack.callback(outer.__enter__)
        mode = stack.enter_context(_Int16Mode()) if enabled else None
        stack.callback(_active_mode.reset, _active_mode.set(mode))
        yield


class _Int16Mode(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        given = {name: value for name, value in keywords.items() if value is not None}
        stand_in, known_keywords = _STAND_INS.get(function, (None, set()))
        if stand_in is not None and given.keys() == known_keywords:
            result = stand_in(*arguments, **given)
            if result is not None:
                return result
        return function(*arguments, **keywords)


def _matmul(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    """Return None for a product that torch should take."""
    if left.ndim < 2 or right.ndim != 2:
        return None
    rows = left.flatten(0, -2)
    if not is_faster_in_int16(rows, right):
        return None
    result: torch.Tensor = _Product.apply(rows, right)  # type: ignore[no-untyped-call]
    if bias is not None:
        result += bias
    # As torch's own products do. A hook on a true view is lost once a model changes that in place.
    reshaped: torch.Tensor = torch.ops.aten._unsafe_view(result, (*left.shape[:-1], right.shape[1]))
    return reshaped


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    return _matmul(inputs, weight.t(), bias)


def _addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    return _matmul(left, right, bias)


def _grouped_mm(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor | None:
    """Multiply each expert's rows by its weight. `offs` has where each one's rows end."""
    if rows.ndim != 2 or weights.ndim != 3 or offs[-1] != len(rows):
        return None
    results = []
    for own, weight in zip(rows.tensor_split(offs[:-1].tolist()), weights.unbind(), strict=True):
        result = _matmul(own, weight)
        results.append(own @ weight if result is None else result)
    return torch.cat(results)


#: Each stands in for a call that has just these keywords.
_STAND_INS: dict[object, tuple[Callable[..., torch.Tensor | None], set[str]]] = {
    torch.nn.functional.linear: (_linear, set()),
    torch.addmm: (_addmm, set()),
    torch.matmul: (_matmul, set()),
    torch.Tensor.matmul: (_matmul, set()),
    getattr(torch, "_grouped_mm", None): (_grouped_mm, {"offs"}),
}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        left_needs_gradient, right_needs_gradient = context.needs_input_grad
        context.save_for_backward(left if right_needs_gradient else None, right if left_needs_gradient else None)
        return product(left, right)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        left, right = context.saved_tensors
        left_gradient = None if right is None else product(gradient, right.T)
        # The right matrix is usually a transposed weight, whose gradient so comes out dense.
        right_gradient = None if left is None else product(gradient.T, left).T
        return left_gradient, right_gradient

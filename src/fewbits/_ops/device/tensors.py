"""Making tensors ready for a kernel, and putting its results where the caller wants them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fewbits._arrays import as_output, is_tensor, outline
from fewbits._ops.gradients import StraightThrough
from fewbits._ops.quantized import Quantized


def dense(tensor: Any) -> Any:
    return tensor.detach().resolve_neg().contiguous()


def axis_last(tensor: Any, axis: int) -> Any:
    return tensor.movedim(axis, -1) if tensor.ndim else tensor.reshape(1)


def result_like(like: Any, shape: Sequence[int], dtype: str, out: Any, name: str = "out") -> Any:
    """`out`, checked, or else a new tensor."""
    if out is None:
        return like.new_empty(shape, dtype=getattr(torch, dtype))
    as_output(out, name, tuple(shape), dtype, True, outline)
    return out


@contextmanager
def room_for(result: Any, *inputs: Any) -> Iterator[Any]:
    """Where a kernel that reads `inputs` can write what belongs in `result`."""
    memory = result.untyped_storage()
    is_ready = result.is_contiguous() and not any(
        each is not None and _overlap(each.untyped_storage(), memory) for each in inputs
    )
    room = result.detach() if is_ready else torch.empty_like(result, memory_format=torch.contiguous_format)
    yield room
    if not is_ready:
        result.detach().copy_(room)


def with_gradient_of(x: Any, result: Any) -> Any:
    return StraightThrough.apply(x, lambda: result) if x.requires_grad and torch.is_grad_enabled() else result  # type: ignore[no-untyped-call]


def through_cpu(
    device: Any, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """For devices that have no kernel: the work is done on copies. Gradients flow through them."""
    out = keywords.get("out")
    result = function(*_moved(list(arguments), "cpu"), **{key: _moved(value, "cpu") for key, value in keywords.items()})
    if out is None:
        return _moved(result, device)
    if not isinstance(out, Quantized):
        return out.copy_(result)
    for part, filled in zip(out._tensors(), result._tensors(), strict=True):
        part.copy_(filled)
    return result._with_parts(out._parts, out)


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, Quantized) and value._is_torch:
        return value._with_parts(_moved(value._tensors(), device))
    if type(value) is list:
        return [_moved(each, device) for each in value]
    return value.to(device) if is_tensor(value) else value


def _overlap(first: Any, second: Any) -> bool:
    return bool(
        first.data_ptr() < second.data_ptr() + second.nbytes() and second.data_ptr() < first.data_ptr() + first.nbytes()
    )

"""Walking and copying the nested tuples, lists, mappings and dataclasses that modules take and return."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fewbits._ops import Quantized

_PLAIN_TYPES = {int, float, bool, str, type(None)}


class Batch(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def batches_of(inputs: Any) -> Iterator[Batch]:
    """A tuple or list is a call's arguments, a mapping its keywords, and anything else its one argument."""
    if isinstance(inputs, torch.Tensor | Mapping):
        inputs = [inputs]
    if isinstance(inputs, str) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs must be an iterable of batches, not {type(inputs).__name__}")
    is_empty = True
    for batch in inputs:
        is_empty = False
        if isinstance(batch, Mapping):
            yield Batch((), dict(batch))
        elif isinstance(batch, tuple | list):
            yield Batch(tuple(batch), {})
        else:
            yield Batch((batch,), {})
    if is_empty:
        raise ValueError("inputs holds no batches; if it is a generator, it may have been used up")


def arrays_in(value: Any, path: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Yield each tensor with its path, such as "1.0" or "logits". A bare tensor's path is None."""
    if isinstance(value, torch.Tensor | Quantized):
        yield path, value
        return
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, tuple | list):
        items = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    for key, item in items:
        if type(item) not in _PLAIN_TYPES:
            yield from arrays_in(item, str(key) if path is None else f"{path}.{key}")


def private_copy(batch: Batch) -> Batch:
    """Return a copy that a forward pass may change. A tensor that was passed twice is still one tensor."""
    # deepcopy refuses tensors that autograd made, and would copy the whole storage behind a slice.
    memo = {id(tensor): tensor.detach().clone() for _, tensor in arrays_in(batch) if isinstance(tensor, torch.Tensor)}

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError):  # Something that cannot be copied, such as a lock, is passed as it is.
            return value

    arguments = tuple(copied(value) for value in batch.arguments)
    keywords = {name: copied(value) for name, value in batch.keywords.items()}
    return Batch(arguments, keywords)

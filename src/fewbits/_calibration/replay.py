"""Running a layer again and again, each time a little further, without repeating its matrix products."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._llm.scratch import Activations, Scratch
from fewbits._llm.stream import first_tensor, forward_replaced


class Replay:
    """A module that has once run to its end on a batch gives that output from then on.

    That is sound because a run stops at the first projection that is not yet quantized: all before it is final.
    """

    def __init__(self, layer: nn.Module, projections: Iterable[nn.Module], scratch: Scratch) -> None:
        projections = set(projections)
        parts = [part for part in layer.children() if projections.intersection(part.modules())]
        self._outputs = {module: Activations(scratch) for module in (*projections, *parts)}
        #: How many things each module returns, or None for a bare tensor.
        self._returned: dict[nn.Module, int | None] = {}

    @contextmanager
    def on(self, batch: int, *, is_last: bool = False) -> Iterator[None]:
        """In the last run of a batch, nothing more is kept."""
        with ExitStack() as stack:
            for module in self._outputs:
                forward = partial(self._forward, module, module.forward, batch, is_last, [])
                stack.enter_context(forward_replaced(module, forward))
            yield

    def _forward(
        self,
        module: nn.Module,
        compute: Callable[..., Any],
        batch: int,
        is_last: bool,
        calls: list[None],
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        key, outputs = (batch, len(calls)), self._outputs[module]
        calls.append(None)
        if key in outputs:
            count = self._returned[module]
            return outputs[key] if count is None else (outputs[key], *[None] * (count - 1))
        result = compute(*arguments, **keywords)
        if not is_last and (torch.is_tensor(result) or all(rest is None for rest in result[1:])):
            self._returned[module] = None if torch.is_tensor(result) else len(result)
            outputs[key] = first_tensor(result)
        return result

"""Batches of tokens on their way through a model's layers, and ways to stop or stand in for a module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._engines.transformers.scratch import Activations

Wrapper = Callable[[torch.Tensor], Any]


class StopForward(Exception):
    """Raised by a hook, to end a forward pass that has gone far enough."""


class Call(NamedTuple):
    """What a layer gets beside its hidden states: masks, positions and the like."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Layer(NamedTuple):
    number: int
    module: nn.Module
    #: The model's names for its parameters and stored buffers.
    keys: list[str]


class HiddenStates:
    """Batches of tokens on their way through the layers."""

    def __init__(self, tokens: Sequence[torch.Tensor], hidden: Activations, calls: list[list[Call]]) -> None:
        self.tokens, self.batches, self._calls = tokens, range(len(calls)), calls
        #: By batch, the input of the next layer.
        self.hidden = hidden

    @property
    def shares_state(self) -> bool:
        """Whether layers leave things for one another in a mapping, as those of Gemma 3n leave keys and values."""
        return any(isinstance(value, Mapping) for call in self._calls[0] for value in call.keywords.values())

    def run(self, layer: Layer, batch: int, hidden: torch.Tensor | None = None) -> torch.Tensor:
        arguments, keywords = self._calls[batch][layer.number]
        output = layer.module(self.hidden[batch] if hidden is None else hidden, *arguments, **keywords)
        return first_tensor(output).float()

    def advance(self, layer: Layer) -> None:
        for batch in self.batches:
            self.hidden[batch] = self.run(layer, batch)


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier, module.forward = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del module.forward
        vars(module).update({"forward": earlier} if earlier else {})


def first_tensor(output: Any) -> torch.Tensor:
    return output if torch.is_tensor(output) else output[0]


def wrapper_like(output: Any) -> Wrapper:
    """For a stand-in: puts a tensor where this output has its first, with None for all else."""
    if torch.is_tensor(output):
        return lambda tensor: tensor
    kind, others = list if isinstance(output, list) else tuple, [None] * (len(output) - 1)
    return lambda tensor: kind((tensor, *others))

"""Batches of tokens on their way through a model's layers, and ways to stop or stand in for a module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._engines.transformers.scratch import Activations

#: Puts a tensor in the tuple or list in which a module returns its output.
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
        self.tokens = tokens
        self.batches = range(len(calls))
        #: By batch, the input of the next layer.
        self.hidden = hidden
        #: By batch and layer.
        self.calls = calls

    @property
    def shares_state(self) -> bool:
        """Whether layers leave things for one another in a mapping, as those of Gemma 3n leave keys and values."""
        return any(isinstance(value, Mapping) for call in self.calls[0] for value in call.keywords.values())

    def run(self, layer: Layer, batch: int, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """Return the layer's output on a batch, or on `hidden` in its place."""
        if hidden is None:
            hidden = self.hidden[batch]
        arguments, keywords = self.calls[batch][layer.number]
        return first_tensor(layer.module(hidden, *arguments, **keywords)).float()

    def advance(self, layer: Layer) -> None:
        """Move every batch past the layer."""
        for batch in self.batches:
            self.hidden[batch] = self.run(layer, batch)


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier_replacement = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if earlier_replacement is None:
            del module.forward
        else:
            module.forward = earlier_replacement


def first_tensor(output: Any) -> torch.Tensor:
    return output if torch.is_tensor(output) else output[0]


def wrapper_like(output: Any) -> Wrapper:
    """Return what a stand-in needs to put a tensor where this output has its first, with None for all else."""
    if torch.is_tensor(output):
        return lambda tensor: tensor
    container = list if isinstance(output, list) else tuple
    others = [None] * (len(output) - 1)
    return lambda tensor: container((tensor, *others))

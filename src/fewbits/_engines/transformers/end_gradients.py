"""The squared gradients of the embedding and the head, which lie outside a backward pass's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._engines.transformers.stream import LayerStream


class HeadSquares:
    """The head's squared gradient is as large as the head, so it is kept as `by_row` times `by_column`."""

    def __init__(self) -> None:
        self.by_row = torch.zeros(())
        self._column_sums = torch.zeros(())

    @property
    def by_column(self) -> torch.Tensor:
        return self._column_sums / self._column_sums.sum().clamp(min=1e-30)

    @contextmanager
    def watching(self, stream: LayerStream) -> Iterator[None]:
        def watch(_: nn.Module, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
            if output.requires_grad:
                output.register_hook(partial(self._add, arguments[0]))

        with stream.model.get_output_embeddings().register_forward_hook(watch):
            yield

    def _add(self, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        input_squares = inputs.detach().flatten(0, -2).float().square()
        gradient_squares = gradient.detach().flatten(0, -2).float().square()
        self.by_row = self.by_row + (gradient_squares * input_squares.sum(1, keepdim=True)).sum(0)
        self._column_sums = self._column_sums + (input_squares * gradient_squares.sum(1, keepdim=True)).sum(0)


class EmbeddingSquares:
    """Only the `rows` of the tokens in the text have a gradient, so only theirs are kept."""

    def __init__(self, stream: LayerStream, tokens: torch.Tensor) -> None:
        self._stream = stream
        self.rows = tokens.unique().to(stream.device)
        self.squares: Any = None

    def add(self, tokens: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add one sample's, from the gradient at its first layer's input."""
        sparse = self._stream.embedding_gradient(tokens, gradient).coalesce()
        if self.squares is None:
            self.squares = torch.zeros(len(self.rows), sparse.shape[1])
        places = torch.searchsorted(self.rows, sparse.indices()[0])
        self.squares.index_add_(0, places, sparse.values().square())

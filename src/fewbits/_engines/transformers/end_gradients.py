"""The squared gradients of the embedding and the head, which lie outside a backward pass's layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fewbits._engines.transformers.stream import LayerStream


class HeadSquares:
    """The head's is as large as the head, so it is kept as an outer product: `by_row` times `by_column`."""

    def __init__(self) -> None:
        self.by_row, self._by_column = torch.zeros(()), torch.zeros(())

    @property
    def by_column(self) -> torch.Tensor:
        return self._by_column / self._by_column.sum().clamp(min=1e-30)

    @contextmanager
    def watching(self, stream: LayerStream) -> Iterator[None]:
        def watch(_: nn.Module, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
            def add(gradient: torch.Tensor) -> None:
                inputs, gradient = (each.detach().flatten(0, -2).float().square() for each in (arguments[0], gradient))
                self.by_row = self.by_row + (gradient * inputs.sum(1, keepdim=True)).sum(0)
                self._by_column = self._by_column + (inputs * gradient.sum(1, keepdim=True)).sum(0)

            if output.requires_grad:
                output.register_hook(add)

        with stream.model.get_output_embeddings().register_forward_hook(watch):
            yield


class EmbeddingSquares:
    """Only the rows of the tokens in the text have any."""

    def __init__(self, stream: LayerStream, tokens: torch.Tensor) -> None:
        self._stream, self.rows = stream, tokens.unique().to(stream.device)
        self.squares: Any = None

    def add(self, tokens: torch.Tensor, gradient: torch.Tensor) -> None:
        """From one sample, and the gradient at its first layer's input."""
        sparse = self._stream.embedding_gradient(tokens, gradient).coalesce()
        if self.squares is None:
            self.squares = torch.zeros(len(self.rows), sparse.shape[1])
        self.squares.index_add_(0, torch.searchsorted(self.rows, sparse.indices()[0]), sparse.values().square())

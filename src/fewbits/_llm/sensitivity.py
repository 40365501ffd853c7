"""Predicting the KL of quantizing each weight alone, from one backward pass.

With G a sample's gradient of a weight and D the weight's error, the prediction is the sum of (G * D)^2 over the values
and the samples, over twice the number of tokens. The squares of G are summed first, so each scheme is rounded once.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from fewbits._formats import Scheme
from fewbits._llm.backward import backward_through
from fewbits._llm.end_gradients import EmbeddingSquares, HeadSquares
from fewbits._llm.flow import Layer
from fewbits._llm.products import running
from fewbits._llm.scratch import Scratch
from fewbits._llm.stream import LayerStream
from fewbits._ops import fake_quantize

#: Values of the head that are rounded at a time.
_CHUNK = 1 << 24


class AsAnalyzed(NamedTuple):
    """How `analyze` rounded one weight."""

    axis: int
    seed: int
    schemes: Sequence[Scheme]

    def losses(self, weight: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
        """For each scheme, the sum of the squared errors times the squared gradients."""
        error, totals = torch.empty(weight.shape), []
        for scheme in self.schemes:
            fake_quantize(weight, scheme, axis=self.axis, seed=self.seed, out=error).sub_(weight)
            totals.append(error.square_().mul_(squares).sum().double())
        return torch.stack(totals)


def predicted_kl(
    stream: LayerStream,
    tokens: torch.Tensor,
    weights: Mapping[str, AsAnalyzed],
    seed: int,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    *,
    with_ends: bool,
) -> dict[str, list[float]]:
    """For those named weights that the decoder's layers use. `with_ends` adds the embedding and the head."""
    sums: dict[str, torch.Tensor] = {}
    has_head, has_embedding = (with_ends and name in weights for name in (stream.head_name, stream.embedding_name))
    with running(stream.device), ExitStack() as hooks:
        head, embedding = HeadSquares(), EmbeddingSquares(stream, tokens)
        if has_head:
            hooks.enter_context(head.watching(stream))
        at_embedding = embedding.add if has_embedding else None
        for layer, run in backward_through(stream, tokens.split(1), seed, scratch, progress, None, at_embedding):
            sums |= _of_layer(stream, layer, weights, run)
        if has_head:
            with stream.head():
                table, step = stream.model.get_output_embeddings().weight, max(1, _CHUNK // len(head.by_column))
                sums[stream.head_name] = sum(  # type: ignore[assignment]
                    weights[stream.head_name].losses(rows, by_row[:, None] * head.by_column)
                    for rows, by_row in zip(table.split(step), head.by_row.split(step), strict=True)
                )
        if has_embedding:
            with stream.embedding():
                name, rows = stream.embedding_name, stream.model.get_input_embeddings().weight[embedding.rows]
                sums[name] = weights[name].losses(rows, embedding.squares) + sums.get(name, 0)
    return {name: (sums[name] / (2 * tokens.numel())).tolist() for name in weights if name in sums}


def _of_layer(
    stream: LayerStream, layer: Layer, weights: Mapping[str, AsAnalyzed], run: Callable[[], None]
) -> dict[str, torch.Tensor]:
    locations, squares = stream.locations(layer, weights), dict[str, torch.Tensor]()

    def add(key: str, parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = parameter.grad, None
        squares[key] = squares[key].addcmul_(gradient, gradient) if key in squares else gradient.square_()

    with ExitStack() as hooks:
        for key in {location.parameter for location in locations.values()}:
            parameter = stream.model.get_parameter_or_buffer(key).requires_grad_()
            hooks.callback(parameter.requires_grad_, False)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(add, key)))
        run()
    return {
        name: weights[name].losses(
            *map(at.within, (stream.model.get_parameter_or_buffer(at.parameter), squares[at.parameter]))
        )
        for name, at in locations.items()
        if at.parameter in squares
    }

"""Predicting the KL of quantizing each weight alone, from one backward pass.

With G a sample's gradient of a weight and D the weight's error, the KL is the mean over samples of the square of the
sum of G * D, over twice a sample's length. Taken so it is noisy, and two steadier estimates stand in for it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from fewbits._checkpoints import Tensor
from fewbits._engines.precision import running
from fewbits._engines.transformers.attention import quick_layers
from fewbits._engines.transformers.backward import LayerWatcher, backward_through
from fewbits._engines.transformers.end_gradients import EmbeddingSquares, HeadSquares
from fewbits._engines.transformers.scratch import Activations, Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Location, as_torch
from fewbits._formats import Scheme
from fewbits._ops import fake_quantize
from fewbits._progress import Stage, begin

#: Values of the head that are rounded at a time.
_CHUNK = 1 << 24
#: Each sample is one draw of the estimate, so they are cut into pieces of at most this many tokens.
_PIECE = 128
#: Where only the size of a weight's error counts, it is found on about this many values.
_SAMPLED_VALUES = 1 << 20
_FEWEST_ROWS = 128


class AsAnalyzed(NamedTuple):
    """How `analyze` rounded one weight."""

    axis: int
    seed: int
    schemes: Sequence[Scheme]

    @property
    def cases(self) -> int:
        return len(self.schemes)

    def errors(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield each scheme's error in turn, in one buffer."""
        error = torch.empty(weight.shape)
        for scheme in self.schemes:
            rounded = fake_quantize(weight, scheme._untiled, axis=self.axis, seed=self.seed, out=error)
            yield rounded.sub_(weight)


class AsStored(NamedTuple):
    """What another checkpoint has in one weight's place."""

    tensor: Tensor
    cases: int = 1

    def errors(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        yield as_torch(self.tensor).to(weight).sub_(weight)


QuantizedWeights = Mapping[str, AsAnalyzed | AsStored]


def predicted_kl(
    stream: LayerStream,
    tokens: torch.Tensor,
    weights: QuantizedWeights,
    seed: int,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    *,
    with_embedding_and_head: bool,
    will_calibrate: bool,
    watch: LayerWatcher | None = None,
) -> dict[str, list[float]]:
    """Return the KL of each case, for those named weights that the decoder's layers use.

    `with_embedding_and_head` adds the embedding and the head. `watch` takes more from the same backward pass.
    """
    begin(Stage.PREDICT)
    pieces = tokens.split(1) if will_calibrate else _short_pieces(tokens)
    has_head = with_embedding_and_head and stream.head_name in weights
    has_embedding = with_embedding_and_head and stream.embedding_name in weights
    losses: dict[str, torch.Tensor] = {}
    # Calibration leaves other errors than these, so more bits would predict them no better.
    with running(stream.device), quick_layers(stream.device, allowed=will_calibrate), ExitStack() as hooks:
        head = HeadSquares()
        embedding = EmbeddingSquares(stream, tokens)
        if has_head:
            hooks.enter_context(head.watching(stream))
        at_embedding = embedding.add if has_embedding else None

        for layer, run_backward in backward_through(stream, pieces, seed, scratch, progress, None, at_embedding):
            locations = stream.locations(layer, weights)
            with watch(layer) if watch else nullcontext():
                if will_calibrate:
                    losses |= _losses_of_any_such_error(stream, locations, weights, run_backward)
                else:
                    losses |= _losses_of_this_error(stream, locations, weights, run_backward, scratch)

        if has_head:
            losses[stream.head_name] = _head_losses(stream, weights[stream.head_name], head)
        if has_embedding:
            name = stream.embedding_name
            # A tied embedding has its loss as the head too.
            losses[name] = _embedding_losses(stream, weights[name], embedding) + losses.get(name, 0)
    return {name: (losses[name] / (2 * tokens.numel())).tolist() for name in weights if name in losses}


def _short_pieces(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    pieces_in_sample = math.ceil(tokens.shape[1] / _PIECE)
    return tuple(piece for sample in tokens.split(1) for piece in sample.tensor_split(pieces_in_sample, 1))


def _losses_of_this_error(
    stream: LayerStream,
    locations: Mapping[str, Location],
    weights: QuantizedWeights,
    run_backward: Callable[[], None],
    scratch: Scratch,
) -> dict[str, torch.Tensor]:
    """Return the geometric mean of the true square, and of the squares of each output row's own sum."""
    errors = Activations(scratch)
    for name, location in locations.items():
        for case, error in enumerate(weights[name].errors(stream.weight_at(location))):
            errors[name, case] = error.bfloat16()

    # For each weight, both estimates of each case.
    estimates: dict[str, torch.Tensor] = {}

    def add(parameter: str, gradient: torch.Tensor) -> None:
        for name, location in locations.items():
            if location.parameter != parameter:
                continue
            if name not in estimates:
                # On a GPU this runs in autograd's own thread, which does not share the default device.
                estimates[name] = gradient.new_zeros((weights[name].cases, 2), dtype=torch.float64)
            weight_gradient = location.within(gradient)
            input_axis = -2 if stream.architecture.is_transposed(name) else -1
            for case, both in enumerate(estimates[name]):
                by_row = errors[name, case].float().mul_(weight_gradient).sum(input_axis).double()
                both += torch.stack([by_row.sum().square(), by_row.square().sum()])

    with _taking_gradients(stream, locations, add):
        run_backward()
    return {name: both.prod(1).sqrt() for name, both in estimates.items()}


def _losses_of_any_such_error(
    stream: LayerStream, locations: Mapping[str, Location], weights: QuantizedWeights, run_backward: Callable[[], None]
) -> dict[str, torch.Tensor]:
    """Calibration will leave other errors of about this size, so only the squares of G * D's own values count."""
    squares: dict[str, torch.Tensor] = {}

    def add(parameter: str, gradient: torch.Tensor) -> None:
        if parameter in squares:
            squares[parameter].addcmul_(gradient, gradient)
        else:
            squares[parameter] = gradient.square_()

    with _taking_gradients(stream, locations, add):
        run_backward()
    return {
        name: _losses(weights[name], stream.weight_at(location), location.within(squares[location.parameter]))
        for name, location in locations.items()
        if location.parameter in squares
    }


@contextmanager
def _taking_gradients(
    stream: LayerStream, locations: Mapping[str, Location], add: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """Within this, each backward pass hands `add` each parameter's name and gradient, and keeps none."""

    def take(key: str, parameter: nn.Parameter) -> None:
        gradient = parameter.grad
        assert gradient is not None
        parameter.grad = None
        add(key, gradient)

    with ExitStack() as hooks:
        for key in {location.parameter for location in locations.values()}:
            parameter = stream.model.get_parameter_or_buffer(key).requires_grad_()
            hooks.callback(parameter.requires_grad_, False)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, key)))
        yield


def _head_losses(stream: LayerStream, quantized: AsAnalyzed | AsStored, squares: HeadSquares) -> torch.Tensor:
    by_column = squares.by_column
    rows_in_chunk = max(1, _CHUNK // len(by_column))
    losses = torch.zeros(quantized.cases, dtype=torch.float64)
    with stream.head():
        weight = stream.model.get_output_embeddings().weight
        for rows, by_row in zip(weight.split(rows_in_chunk), squares.by_row.split(rows_in_chunk), strict=True):
            losses += _losses(quantized, rows, by_row[:, None] * by_column)
    return losses


def _embedding_losses(stream: LayerStream, quantized: AsAnalyzed | AsStored, seen: EmbeddingSquares) -> torch.Tensor:
    with stream.embedding():
        rows = stream.model.get_input_embeddings().weight[seen.rows]
        return _losses(quantized, rows, seen.squares)


def _sampled_rows(weight: torch.Tensor, squares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return some rows of a large weight, and squares with which they stand for all.

    A row is drawn in proportion to the loss that its size suggests, so the few that matter most are not missed.
    """
    count = max(_FEWEST_ROWS, _SAMPLED_VALUES // weight.shape[-1])
    if weight.shape[:-1].numel() <= count:
        return weight, squares
    rows = weight.flatten(0, -2)
    squares = squares.flatten(0, -2)
    expected = (squares.sum(1).double() * rows.norm(dim=1).double().square()).clamp(min=1e-300)
    ends = expected.cumsum(0)
    share = ends[-1] / count
    drawn = torch.searchsorted(ends, (torch.arange(count) + 0.5) * share).clamp(max=len(rows) - 1)
    return rows[drawn], squares[drawn] * (share / expected[drawn]).float()[:, None]


def _losses(quantized: AsAnalyzed | AsStored, weight: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """Return, for each case, the sum of the squared errors times the squared gradients."""
    if isinstance(quantized, AsAnalyzed) and quantized.axis % weight.ndim == weight.ndim - 1:
        weight, squares = _sampled_rows(weight, squares)
        quantized = quantized._replace(axis=-1)
    return torch.stack([error.square_().mul_(squares).sum().double() for error in quantized.errors(weight)])

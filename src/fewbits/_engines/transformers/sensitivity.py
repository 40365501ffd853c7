"""Predicting the KL of quantizing each weight alone, from one backward pass.

With G a sample's gradient of a weight and D the weight's error, the KL is the mean over samples of the square of the
sum of G * D, over twice a sample's length. Taken so it is noisy, and two steadier estimates stand in for it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from fewbits._checkpoints import Tensor
from fewbits._engines.transformers.backward import backward_through
from fewbits._engines.transformers.end_gradients import EmbeddingSquares, HeadSquares
from fewbits._engines.transformers.input_errors import InputErrors
from fewbits._engines.transformers.products import running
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


class AsAnalyzed(NamedTuple):
    """How `analyze` rounded one weight."""

    axis: int
    seed: int
    schemes: Sequence[Scheme]

    @property
    def cases(self) -> int:
        return len(self.schemes)

    def errors(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each scheme's in turn, in one buffer."""
        error = torch.empty(weight.shape)
        for scheme in self.schemes:
            yield fake_quantize(weight, scheme._untiled, axis=self.axis, seed=self.seed, out=error).sub_(weight)


class AsStored(NamedTuple):
    """What another checkpoint has in one weight's place."""

    tensor: Tensor
    cases: int = 1

    def errors(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        yield as_torch(self.tensor).to(weight).sub_(weight)


Changed = Mapping[str, AsAnalyzed | AsStored]


def predicted_kl(
    stream: LayerStream,
    tokens: torch.Tensor,
    weights: Changed,
    seed: int,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    *,
    with_ends: bool,
    will_calibrate: bool,
    inputs: InputErrors | None = None,
) -> dict[str, list[float]]:
    """For those named weights that the decoder's layers use. `with_ends` adds the embedding and the head."""
    begin(Stage.PREDICT)
    sums: dict[str, torch.Tensor] = {}
    pieces = tokens.split(1)
    if not will_calibrate:
        pieces = tuple(piece for row in pieces for piece in row.tensor_split(-(-tokens.shape[1] // _PIECE), 1))
    has_head, has_embedding = (with_ends and name in weights for name in (stream.head_name, stream.embedding_name))
    with running(stream.device), ExitStack() as hooks:
        head, embedding = HeadSquares(), EmbeddingSquares(stream, tokens)
        if has_head:
            hooks.enter_context(head.watching(stream))
        at_embedding = embedding.add if has_embedding else None
        for layer, run in backward_through(stream, pieces, seed, scratch, progress, None, at_embedding):
            locations = stream.locations(layer, weights)
            with inputs.watching(layer) if inputs else nullcontext():
                if will_calibrate:
                    sums |= _of_any_such_error(stream, locations, weights, run)
                else:
                    sums |= _of_this_error(stream, locations, weights, run, Activations(scratch))
        if has_head:
            with stream.head():
                table, step = stream.model.get_output_embeddings().weight, max(1, _CHUNK // len(head.by_column))
                sums[stream.head_name] = sum(  # type: ignore[assignment]
                    _losses(weights[stream.head_name], rows, by_row[:, None] * head.by_column)
                    for rows, by_row in zip(table.split(step), head.by_row.split(step), strict=True)
                )
        if has_embedding:
            with stream.embedding():
                name, rows = stream.embedding_name, stream.model.get_input_embeddings().weight[embedding.rows]
                sums[name] = _losses(weights[name], rows, embedding.squares) + sums.get(name, 0)
    return {name: (sums[name] / (2 * tokens.numel())).tolist() for name in weights if name in sums}


def _of_this_error(
    stream: LayerStream,
    locations: Mapping[str, Location],
    weights: Changed,
    run: Callable[[], None],
    errors: Activations,
) -> dict[str, torch.Tensor]:
    """The geometric mean of the true square, and of the squares of each output row's own sum."""
    sums: dict[str, torch.Tensor] = {}
    for name, at in locations.items():
        for index, error in enumerate(weights[name].errors(_weight_at(stream, at))):
            errors[name, index] = error.bfloat16()

    def add(key: str, gradient: torch.Tensor) -> None:
        for name, at in locations.items():
            if at.parameter == key:
                own, input_axis = at.within(gradient), -2 if stream.architecture.is_transposed(name) else -1
                # On a GPU this runs in autograd's own thread, which does not share the default device.
                totals = sums.setdefault(name, gradient.new_zeros((weights[name].cases, 2), dtype=torch.float64))
                for index, total in enumerate(totals):
                    by_row = errors[name, index].float().mul_(own).sum(input_axis).double()
                    total += torch.stack([by_row.sum().square(), by_row.square().sum()])

    _with_gradients(stream, locations, add, run)
    return {name: totals.prod(1).sqrt() for name, totals in sums.items()}


def _of_any_such_error(
    stream: LayerStream, locations: Mapping[str, Location], weights: Changed, run: Callable[[], None]
) -> dict[str, torch.Tensor]:
    """Calibration will leave other errors of about this size, so only the squares of G * D's own values count."""
    squares: dict[str, torch.Tensor] = {}

    def add(key: str, gradient: torch.Tensor) -> None:
        squares[key] = squares[key].addcmul_(gradient, gradient) if key in squares else gradient.square_()

    _with_gradients(stream, locations, add, run)
    return {
        name: _losses(weights[name], _weight_at(stream, at), at.within(squares[at.parameter]))
        for name, at in locations.items()
        if at.parameter in squares
    }


def _with_gradients(
    stream: LayerStream,
    locations: Mapping[str, Location],
    add: Callable[[str, torch.Tensor], None],
    run: Callable[[], None],
) -> None:
    """`add` gets each parameter's name and gradient, for each sample."""

    def take(key: str, parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = parameter.grad, None
        add(key, gradient)

    with ExitStack() as hooks:
        for key in {location.parameter for location in locations.values()}:
            parameter = stream.model.get_parameter_or_buffer(key).requires_grad_()
            hooks.callback(parameter.requires_grad_, False)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, key)))
        run()


def _losses(change: AsAnalyzed | AsStored, weight: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    """For each case, the sum of the squared errors times the squared gradients."""
    return torch.stack([error.square_().mul_(squares).sum().double() for error in change.errors(weight)])


def _weight_at(stream: LayerStream, at: Location) -> torch.Tensor:
    return at.within(stream.model.get_parameter_or_buffer(at.parameter).detach())

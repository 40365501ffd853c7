"""Predicting the KL of quantizing each weight alone, from one backward pass.

With G a sample's gradient of a weight and D the weight's error, G * D is summed along each output row, and squared.
The prediction is the total over rows and samples, over twice the number of tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from fewbits._formats import Scheme
from fewbits._llm.backward import backward_through
from fewbits._llm.products import running
from fewbits._llm.scratch import Scratch
from fewbits._llm.stream import LayerStream
from fewbits._llm.weights import Location
from fewbits._ops import fake_quantize


class AsAnalyzed(NamedTuple):
    """How `analyze` rounded one weight."""

    axis: int
    seed: int


def predicted_kl(
    stream: LayerStream,
    tokens: torch.Tensor,
    weights: Mapping[str, AsAnalyzed],
    schemes: Sequence[Scheme],
    seed: int,
    scratch: Scratch,
    progress: Callable[[int, int], object],
) -> dict[str, list[float]]:
    """For each scheme, on those named weights that the decoder's layers use."""
    sums: dict[str, torch.Tensor] = {}

    def score(locations: Mapping[str, Location], parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        for name, location in locations.items():
            weight, gradient = location.within(parameter.detach()), location.within(parameter.grad)
            totals, error = sums.setdefault(name, torch.zeros(len(schemes)).double()), torch.empty(weight.shape)
            input_axis = -2 if stream.architecture.is_transposed(name) else -1
            for index, scheme in enumerate(schemes):
                fake_quantize(weight, scheme, **weights[name]._asdict(), out=error).sub_(weight)
                totals[index] += error.mul_(gradient).sum(input_axis).double().square().sum()
        parameter.grad = None

    with running(stream.device):
        for layer, run in backward_through(stream, tokens.split(1), seed, scratch, progress):
            by_parameter: dict[str, dict[str, Location]] = {}
            for name, location in stream.locations(layer, weights).items():
                by_parameter.setdefault(location.parameter, {})[name] = location
            with ExitStack() as hooks:
                for key, locations in by_parameter.items():
                    parameter = stream.model.get_parameter_or_buffer(key).requires_grad_()
                    hooks.callback(parameter.requires_grad_, False)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(score, locations)))
                run()
    return {name: (sums[name] / (2 * tokens.numel())).tolist() for name in weights if name in sums}

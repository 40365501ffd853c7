"""Summing the squares of a transformers layer's inputs while it runs, for an imatrix."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._calibration.experts import by_expert
from fewbits._calibration.input_squares import InputSquares
from fewbits._calibration.repair import Observation
from fewbits._calibration.structure import holds_experts
from fewbits._engines.transformers.experts import activated, first_stack
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Location

#: By name, some of one module's weights.
_Locations = Mapping[str, Location]


@contextmanager
def summing_squares(stream: LayerStream, locations: _Locations) -> Iterator[dict[str, InputSquares]]:
    """Yield the sums, which grow whenever the loaded layer runs within this."""
    squares: dict[str, InputSquares] = {}
    by_module: dict[nn.Module, dict[str, Location]] = {}
    for name, location in locations.items():
        input_axis = 0 if stream.architecture.is_transposed(name) else -1
        squares[name] = InputSquares.zeros(1, stream.checkpoint[name].shape[input_axis])
        by_module.setdefault(stream.module_at(location), {})[name] = location

    with ExitStack() as hooks:
        for module, own in by_module.items():
            if holds_experts(module):
                add = partial(_add_routed, squares, own, stream.architecture.experts.is_held_transposed)
            else:
                add = partial(_add_inputs, squares, own)
            hooks.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))
        yield squares


def _add_inputs(
    squares: Mapping[str, InputSquares], locations: _Locations, _: nn.Module, arguments: Any, keywords: Any
) -> None:
    inputs = [*arguments, *keywords.values()][0]
    for name in locations:
        _add(squares[name], inputs)


def _add_routed(
    squares: Mapping[str, InputSquares],
    locations: _Locations,
    is_transposed: bool,
    module: nn.Module,
    arguments: Any,
    keywords: Any,
) -> None:
    """Each expert counts only the tokens that chose it."""
    given = [*arguments, *keywords.values()]
    tokens = Observation(given[0].flatten(0, -2))
    routing = tuple(given[1:])
    stack = module.get_parameter(first_stack(module))
    routed = [each.inputs for each in by_expert(len(stack), routing, tokens)]
    for name, location in locations.items():
        assert location.expert is not None
        inputs = routed[location.expert]
        if location.parameter.endswith("down_proj"):
            gate_up = stack[location.expert]
            inputs = activated(module, inputs @ (gate_up if is_transposed else gate_up.T))
        _add(squares[name], inputs)


def _add(squares: InputSquares, inputs: torch.Tensor) -> None:
    rows = inputs.flatten(0, -2).float()
    if rows.is_cpu:
        squares.add(0, rows.numpy())
    else:
        squares.add_sums(0, rows.square().sum(0).cpu().numpy(), len(rows))

"""What each expert of a stack gets: the tokens that the quantized model routes to it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fewbits._calibration.observing import Observer
from fewbits._calibration.repair import Observation
from fewbits._engines.transformers.experts import Transform, activated, first_stack
from fewbits._engines.transformers.hook_points import HookPoint
from fewbits._engines.transformers.scratch import Activations, Scratch


class RoutedTokens:
    def __init__(
        self, module: nn.Module, observer: Observer, scratch: Scratch, rounders: Mapping[HookPoint, Transform]
    ) -> None:
        at_input, self._at_down = (
            rounders.get(HookPoint(module, stack)) for stack in (first_stack(module), "down_proj")
        )
        self._module, self._rows, self._batches = module, Activations(scratch), list[int]()
        count = len(module.get_parameter("down_proj"))
        for batch, arguments, seen in observer.calls(module):
            self._batches.append(batch)
            seen = seen._replace(inputs=at_input(seen.inputs)) if at_input else seen
            for expert, routed in enumerate(_by_expert(count, arguments[1:], seen)):
                for field, rows in enumerate(routed):
                    if rows is not None and len(rows):
                        self._rows[expert, batch, field] = rows

    def at_input(self, expert: int) -> Iterator[Observation]:
        for batch in (batch for batch in self._batches if (expert, batch, 0) in self._rows):
            yield Observation(self._rows[expert, batch, 0], *(self._rows.get((expert, batch, n)) for n in (1, 2)))

    def after_activation(self, expert: int, original: torch.Tensor, quantized: torch.Tensor) -> Iterator[Observation]:
        """What its down projection gets. The two weights are its gate and up projections together, as [out, in]."""
        for inputs, weights, original_inputs, _ in self.at_input(expert):
            before = None if original_inputs is None else activated(self._module, original_inputs @ original.T)
            after = activated(self._module, inputs @ quantized.T)
            yield Observation(self._at_down(after) if self._at_down else after, weights, before)


def _by_expert(count: int, routing: tuple[Any, ...], seen: Observation) -> Iterator[Observation]:
    if not routing:  # Llama 4 gives every expert every token, times a score that is zero unless it was chosen.
        for rows in seen.inputs.unflatten(0, (count, -1)):
            yield Observation(rows[rows.any(1)])
        return
    chosen, scores = routing[0].flatten(0, -2), routing[1].flatten(0, -2)
    for expert in range(count):
        tokens, places = torch.where(chosen == expert)
        # An expert's error reaches the stream times its score.
        weights = scores[tokens, places, None].float() * (1 if seen.weights is None else seen.weights[tokens])
        original = None if seen.original_inputs is None else seen.original_inputs[tokens]
        yield Observation(seen.inputs[tokens], weights, original)

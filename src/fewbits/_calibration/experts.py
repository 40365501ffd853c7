"""What each expert of a stack gets: the tokens that the quantized model routes to it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fewbits._calibration.observing import Observer
from fewbits._calibration.repair import Observation
from fewbits._llm.scratch import Activations, Scratch


class RoutedTokens:
    def __init__(self, module: nn.Module, observer: Observer, scratch: Scratch) -> None:
        self._module, self._rows, self._batches = module, Activations(scratch), list[int]()
        count = len(module.get_parameter("down_proj"))
        for batch, arguments, seen in observer.calls(module):
            self._batches.append(batch)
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
            before = None if original_inputs is None else self._activated(original_inputs @ original.T)
            yield Observation(self._activated(inputs @ quantized.T), weights, before)

    def _activated(self, outputs: torch.Tensor) -> Any:
        module: Any = self._module
        if not hasattr(module, "gate_up_proj"):
            return module.act_fn(outputs)
        if hasattr(module, "_apply_gate"):
            return module._apply_gate(outputs)
        gate, up = outputs.chunk(2, dim=-1)
        return module.act_fn(gate) * up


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

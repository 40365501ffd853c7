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
    """Sorts what a module of stacked experts gets by expert, and keeps it."""

    def __init__(
        self, module: nn.Module, observer: Observer, scratch: Scratch, quantizers: Mapping[HookPoint, Transform]
    ) -> None:
        self._module = module
        self._quantize_down_input = quantizers.get(HookPoint(module, "down_proj"))
        #: By expert, batch and field of `Observation`.
        self._rows = Activations(scratch)
        self._batches: list[int] = []

        quantize_input = quantizers.get(HookPoint(module, first_stack(module)))
        experts = len(module.get_parameter("down_proj"))
        for batch, arguments, seen in observer.calls(module):
            self._batches.append(batch)
            if quantize_input is not None:
                seen = seen._replace(inputs=quantize_input(seen.inputs))
            for expert, routed in enumerate(by_expert(experts, arguments[1:], seen)):
                for field, rows in routed._asdict().items():
                    if rows is not None and len(rows):
                        self._rows[expert, batch, field] = rows

    def at_input(self, expert: int) -> Iterator[Observation]:
        """Yield what the expert's gate and up projections get."""
        for batch in self._batches:
            if (expert, batch, "inputs") in self._rows:
                yield Observation(
                    inputs=self._rows[expert, batch, "inputs"],
                    token_weights=self._rows.get((expert, batch, "token_weights")),
                    original_inputs=self._rows.get((expert, batch, "original_inputs")),
                )

    def after_activation(self, expert: int, original: torch.Tensor, quantized: torch.Tensor) -> Iterator[Observation]:
        """Yield what its down projection gets. Both weights are its gate and up projections together, as [out, in]."""
        for seen in self.at_input(expert):
            original_inputs = None
            if seen.original_inputs is not None:
                original_inputs = activated(self._module, seen.original_inputs @ original.T)
            inputs = activated(self._module, seen.inputs @ quantized.T)
            if self._quantize_down_input is not None:
                inputs = self._quantize_down_input(inputs)
            yield Observation(inputs, seen.token_weights, original_inputs)


def by_expert(experts: int, routing: tuple[Any, ...], seen: Observation) -> Iterator[Observation]:
    """Yield the tokens that each expert gets."""
    if not routing:  # Llama 4 gives every expert every token, times a score that is zero unless it was chosen.
        for rows in seen.inputs.unflatten(0, (experts, -1)):
            yield Observation(rows[rows.any(1)])
        return
    chosen = routing[0].flatten(0, -2)
    scores = routing[1].flatten(0, -2)
    for expert in range(experts):
        tokens, places = torch.where(chosen == expert)
        # An expert's error reaches the stream times its score.
        token_weights = scores[tokens, places, None].float()
        if seen.token_weights is not None:
            token_weights = token_weights * seen.token_weights[tokens]
        original_inputs = None if seen.original_inputs is None else seen.original_inputs[tokens]
        yield Observation(seen.inputs[tokens], token_weights, original_inputs)

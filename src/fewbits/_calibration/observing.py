"""Running one layer on both the original model's hidden states and the quantized model's, to see what its
projections get, and what they should give."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._calibration.replay import Replay
from fewbits._calibration.structure import structure_of
from fewbits._llm.scratch import Activations, Scratch
from fewbits._llm.stream import Flow, Layer, Stop, first_tensor

#: Keeps a token whose stream is nearly zero from outweighing all others.
_HEAVIEST_TOKEN = 10


class Observation(NamedTuple):
    """One batch at one group of projections, as [tokens, width]. Each token's rows are multiplied by its weight."""

    #: What the group gets in the quantized model.
    inputs: torch.Tensor
    #: What it got in the original model, if it got the same tokens there.
    original_inputs: torch.Tensor | None
    #: Instead, for a projection that ends a branch: the output, without bias, that would restore the residual stream.
    wanted_outputs: torch.Tensor | None


class Observer:
    def __init__(self, layer: Layer, original: Flow, quantized: Flow, scratch: Scratch) -> None:
        """Runs the layer as it is, which moves the `original` flow past it."""
        self._layer, self._quantized = layer, quantized
        self.groups, self.branches = structure_of(layer.module, partial(original.run, layer, 0), original.hidden[0])
        self._replay = Replay(layer.module, (module for group in self.groups for module in group), scratch)
        self._ends = {branch.module: branch for branch in self.branches}
        #: By module and batch: each branch's output, and each other group's input.
        self._recorded = Activations(scratch)
        #: By batch: the original residual stream minus the quantized one, up to the next branch.
        self._drift, self._token_weights = Activations(scratch), Activations(scratch)
        self._drifted: set[tuple[nn.Module, int]] = set()
        for batch in original.batches:
            self._record(original, batch)

    def observe(self, group: list[nn.Module]) -> Iterator[Observation]:
        """Groups must be observed in their order, each after all before it have their final weights."""
        first = group[0]
        for batch in self._quantized.batches:
            if (given := self._input_of(first, batch)) is None:
                continue
            inputs, original, wanted = given.flatten(0, -2), None, None
            recorded = self._recorded[first, batch].flatten(0, -2) if (first, batch) in self._recorded else None
            if recorded is not None and first in self._ends:
                wanted = recorded + self._drift[batch].flatten(0, -2) / self._ends[first].multiplier
                wanted = wanted if first.bias is None else wanted - first.get_parameter("bias")
            elif recorded is not None and recorded.shape == inputs.shape and self.branches:
                original = recorded
            weights = self._token_weights[batch] if self.branches else None
            if weights is None or len(weights) != len(inputs):  # An expert gets only some of the tokens.
                weights = torch.ones(1, 1)
            yield Observation(
                inputs * weights, *(each if each is None else each.mul_(weights) for each in (original, wanted))
            )

    def finish(self) -> None:
        """Move the quantized flow past the layer."""
        for batch in self._quantized.batches:
            with self._replay.on(batch, is_last=True):
                self._quantized.hidden[batch] = self._quantized.run(self._layer, batch)

    def _record(self, original: Flow, batch: int) -> None:
        def keep(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
            if (module, batch) not in self._recorded:
                self._recorded[module, batch] = first_tensor(output) if module in self._ends else arguments[0]

        with ExitStack() as hooks:
            for module in {*(group[0] for group in self.groups), *self._ends}:
                hooks.enter_context(module.register_forward_hook(keep))
            before, after = original.hidden[batch], original.run(self._layer, batch)
        original.hidden[batch] = after
        if self.branches:
            # A norm divides by the stream's size, so error matters less where that is large.
            size = torch.maximum(before.norm(dim=-1), after.norm(dim=-1)).reshape(-1, 1)
            self._token_weights[batch] = (size.median() / size).nan_to_num(1).clamp(max=_HEAVIEST_TOKEN)
            self._drift[batch] = before.sub_(self._quantized.hidden[batch])

    def _input_of(self, projection: nn.Module, batch: int) -> torch.Tensor | None:
        """Run the quantized flow as far as the projection. None if it gets no token of this batch."""
        reached: list[torch.Tensor] = []

        def stop(_: nn.Module, arguments: tuple[torch.Tensor]) -> None:
            reached.append(arguments[0])
            raise Stop

        def follow_drift(module: nn.Module, _: Any, output: Any) -> None:
            if (module, batch) not in self._drifted:
                self._drifted.add((module, batch))
                gap = self._recorded[module, batch].sub_(first_tensor(output))
                self._drift[batch] = self._drift[batch].add_(gap, alpha=self._ends[module].multiplier)

        with ExitStack() as hooks, self._replay.on(batch), suppress(Stop):
            hooks.enter_context(projection.register_forward_pre_hook(stop))
            for module in self._ends:
                hooks.enter_context(module.register_forward_hook(follow_drift))
            self._quantized.run(self._layer, batch)
        return reached.pop() if reached and reached[0].numel() else None

"""Running one layer as it is, and keeping what every quantized model is then compared with."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fewbits._calibration.repair import Observation
from fewbits._calibration.structure import Structure, is_linear
from fewbits._calibration.token_weights import by_stream_size, with_sinks_raised
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer, first_tensor
from fewbits._engines.transformers.scratch import Activations, Scratch

#: Channel scales take a high root of the powers, so these need few tokens.
_BATCHES_FOR_POWERS = 2


class OriginalPass:
    def __init__(
        self, layer: Layer, structure: Structure, original: HiddenStates, scratch: Scratch, *, keeps_samples: bool
    ) -> None:
        """Run the layer once on each batch, which moves the `original` hidden states past it."""
        self.layer = layer
        self.structure = structure
        self.branches = {branch.module: branch for branch in structure.branches}
        self.writers = {branch.writer: branch for branch in structure.branches if branch.writer is not None}
        self._groups = {group[0]: group for group in structure.groups}

        #: By module and batch: each group's input, and each branch's and writer's output.
        self.inputs = Activations(scratch)
        self.outputs = Activations(scratch)
        #: By batch, if the layer has branches.
        self.stream_before = Activations(scratch)
        self.token_weights = Activations(scratch)
        #: For each linear layer, the weighted sum of squares of each input column, on the first few batches.
        self.powers: dict[nn.Module, torch.Tensor] = {}
        self._samples = Activations(scratch) if keeps_samples else None
        for batch in original.batches:
            self._run(original, batch)

    def samples(self, group: list[nn.Module]) -> Observation:
        """Return the original inputs that gave the group's `powers`."""
        kept = self._samples
        assert kept is not None
        batches = [batch for batch in range(_BATCHES_FOR_POWERS) if (group[0], batch) in kept]
        inputs = torch.cat([kept[group[0], batch] for batch in batches])
        token_weights = torch.cat([kept["token_weights", batch] for batch in batches])
        return Observation(inputs, token_weights)

    def is_lone_writer(self, module: nn.Module) -> bool:
        """Tell whether a group is one projection that ends a branch. That is repaired toward its outputs."""
        return module in self.writers and len(self._groups[module]) == 1

    def _run(self, original: HiddenStates, batch: int) -> None:
        inputs_for_powers: dict[nn.Module, torch.Tensor] = {}

        def keep_input(module: nn.Module, arguments: tuple[Any, ...]) -> None:
            if batch < _BATCHES_FOR_POWERS and is_linear(module):
                inputs_for_powers[module] = arguments[0].flatten(0, -2)
            if (module, batch) not in self.inputs and not self.is_lone_writer(module):
                self.inputs[module, batch] = arguments[0]

        def keep_output(module: nn.Module, _: Any, output: Any) -> None:
            self.outputs[module, batch] = first_tensor(output)

        writers_before_norms = [writer for writer, branch in self.writers.items() if branch.gains is not None]
        with ExitStack() as hooks:
            for module in self._groups:
                hooks.enter_context(module.register_forward_pre_hook(keep_input))
            for module in {*self.branches, *writers_before_norms}:
                hooks.enter_context(module.register_forward_hook(keep_output))
            before = original.hidden[batch]
            after = original.run(self.layer, batch)
        original.hidden[batch] = after

        token_weights = by_stream_size(before, after)
        if self.branches:
            self.token_weights[batch] = with_sinks_raised(token_weights, before)
            self.stream_before[batch] = before
        # A sample's first token can be huge.
        sample_length = original.tokens[batch].shape[1]
        token_weights[::sample_length] = 0
        for module, inputs in inputs_for_powers.items():
            if len(inputs) == len(token_weights):
                self._add_to_powers(module, batch, inputs, token_weights)

    def _add_to_powers(self, module: nn.Module, batch: int, inputs: torch.Tensor, token_weights: torch.Tensor) -> None:
        if self._samples is not None:
            self._samples[module, batch] = inputs
            self._samples["token_weights", batch] = token_weights
        power = (inputs * token_weights).square_().sum(0) + self.powers.get(module, 0)
        self.powers |= dict.fromkeys(self._groups[module], power)

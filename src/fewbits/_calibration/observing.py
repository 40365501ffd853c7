"""Running one layer on both the original model's hidden states and the quantized model's, to see what its
projections get, and what they should give."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._calibration.repair import Observation
from fewbits._calibration.structure import Branch, Structure, is_linear
from fewbits._calibration.token_weights import HEAVIEST, by_stream_size, cap_drift, with_sinks_raised
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer, StopForward, first_tensor, forward_replaced
from fewbits._engines.transformers.scratch import Activations, Scratch

#: Channel scales take a high root of the powers, so these need few tokens.
_BATCHES_FOR_POWERS = 2


class Observer:
    """The quantized model runs the layer once for each group, as far as that group.

    A part of the layer that has run to its end is final, so its output is kept, and stands in for it from then on.
    """

    def __init__(
        self,
        layer: Layer,
        structure: Structure,
        original: HiddenStates,
        quantized: HiddenStates,
        scratch: Scratch,
        *,
        keeps_samples: bool,
    ) -> None:
        """Run the layer as it is, which moves the `original` hidden states past it."""
        self._layer = layer
        self._structure = structure
        self._quantized = quantized
        self._scratch = scratch
        self._groups = {group[0]: group for group in structure.groups}
        self._branches = {branch.module: branch for branch in structure.branches}
        self._writers = {branch.writer: branch for branch in structure.branches if branch.writer is not None}

        #: By module and batch, in the original model: each group's input, and each branch's and writer's output.
        self._original_inputs = Activations(scratch)
        self._original_outputs = Activations(scratch)
        #: By part and batch, in the quantized model.
        self._finished_outputs = Activations(scratch)
        #: The projection that is being observed, if it ends a part, and its inputs by batch.
        self._part_end: tuple[nn.Module, Activations] | None = None
        #: By batch: the original residual stream minus the quantized one, up to the next branch.
        self._drift = Activations(scratch)
        #: The branches, each with a batch, whose own error is in the drift already.
        self._in_drift: set[tuple[nn.Module, int]] = set()
        self._token_weights = Activations(scratch)
        self._samples = Activations(scratch) if keeps_samples else None

        #: For each linear layer, the weighted sum of squares of each input column, on the first few batches.
        self.powers: dict[nn.Module, torch.Tensor] = {}
        #: What a linear layer's inputs have been divided by since the original ran.
        self.input_scales: dict[nn.Module, torch.Tensor] = {}
        for batch in original.batches:
            self._run_original(original, batch)

    def observe(self, group: list[nn.Module]) -> Iterator[Observation]:
        """Yield what a group gets. Observe groups in their order, each once all before it have their final weights."""
        module = group[0]
        for batch, arguments, seen in self.calls(module):
            if self._is_lone_writer(module) and seen.token_weights is not None:
                seen = self._with_wanted_outputs(seen, self._writers[module], batch)
            if self._part_end is not None:
                _, inputs = self._part_end
                inputs[batch] = arguments[0]
            yield seen

    def calls(self, module: nn.Module) -> Iterator[tuple[int, tuple[Any, ...], Observation]]:
        """Yield each batch that reaches the module, with its arguments, and the first of those as an observation."""
        self._finish_part()
        if module in self._structure.part_ended_by:
            self._part_end = (module, Activations(self._scratch))
        for batch in self._quantized.batches:
            arguments = self._run_until(module, batch)
            if arguments and arguments[0].numel():
                yield batch, arguments, self._observation(module, batch, arguments[0].flatten(0, -2))

    def samples(self, group: list[nn.Module]) -> Observation:
        """Return the original inputs that gave the group's `powers`."""
        kept = self._samples
        assert kept is not None
        batches = [batch for batch in range(_BATCHES_FOR_POWERS) if (group[0], batch) in kept]
        inputs = torch.cat([kept[group[0], batch] for batch in batches])
        token_weights = torch.cat([kept["token_weights", batch] for batch in batches])
        return Observation(inputs, token_weights)

    def finish(self) -> None:
        """Move the quantized model's hidden states past the layer."""
        self._finish_part()
        for batch in self._quantized.batches:
            with self._reusing_finished_parts(batch):
                self._quantized.hidden[batch] = self._quantized.run(self._layer, batch)

    def _is_lone_writer(self, module: nn.Module) -> bool:
        """Tell whether a group is one projection that ends a branch. That is repaired toward its outputs."""
        return module in self._writers and len(self._groups[module]) == 1

    def _run_original(self, original: HiddenStates, batch: int) -> None:
        inputs_for_powers: dict[nn.Module, torch.Tensor] = {}

        def keep_input(module: nn.Module, arguments: tuple[Any, ...]) -> None:
            if batch < _BATCHES_FOR_POWERS and is_linear(module):
                inputs_for_powers[module] = arguments[0].flatten(0, -2)
            if (module, batch) not in self._original_inputs and not self._is_lone_writer(module):
                self._original_inputs[module, batch] = arguments[0]

        def keep_output(module: nn.Module, _: Any, output: Any) -> None:
            self._original_outputs[module, batch] = first_tensor(output)

        writers_before_norms = [writer for writer, branch in self._writers.items() if branch.gains is not None]
        with ExitStack() as hooks:
            for module in self._groups:
                hooks.enter_context(module.register_forward_pre_hook(keep_input))
            for module in {*self._branches, *writers_before_norms}:
                hooks.enter_context(module.register_forward_hook(keep_output))
            before = original.hidden[batch]
            after = original.run(self._layer, batch)
        original.hidden[batch] = after

        token_weights = by_stream_size(before, after)
        if self._branches:
            self._token_weights[batch] = with_sinks_raised(token_weights, before)
            self._drift[batch] = before.sub_(self._quantized.hidden[batch])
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

    def _observation(self, module: nn.Module, batch: int, inputs: torch.Tensor) -> Observation:
        # An expert of its own module gets only some of the tokens, and others than it got in the original.
        if len(inputs) != self._quantized.tokens[batch].numel():
            return Observation(inputs)
        token_weights = self._token_weights[batch] if self._branches else torch.ones(len(inputs), 1)
        if (module, batch) not in self._original_inputs:
            return Observation(inputs, token_weights)
        original_inputs = self._original_inputs[module, batch].flatten(0, -2)
        if original_inputs.shape != inputs.shape:
            return Observation(inputs, token_weights)
        if module in self.input_scales:
            original_inputs.div_(self.input_scales[module])
        return Observation(inputs, token_weights, original_inputs)

    def _with_wanted_outputs(self, seen: Observation, branch: Branch, batch: int) -> Observation:
        """Ask the branch's writer for its original output, plus what would undo the residual stream's drift."""
        token_weights = seen.token_weights
        assert branch.writer is not None and token_weights is not None
        correction = self._drift[batch].flatten(0, -2).div_(branch.multiplier)
        cap_drift(correction, token_weights)

        if branch.gains is None:
            outputs = self._original_outputs[branch.module, batch].flatten(0, -2)
        else:
            # Go back through the norm. A channel that it all but shuts cannot make up for anything.
            outputs = self._original_outputs[branch.writer, batch].flatten(0, -2)
            size = outputs.float().square().mean(1, keepdim=True).sqrt()
            squared_gains = branch.gains.square()
            inverse_gains = branch.gains / (squared_gains + 0.1 * squared_gains.median()).clamp(min=1e-30)
            correction *= size * inverse_gains
            token_weights = (token_weights * (size.median() / size).nan_to_num(1)).clamp(max=HEAVIEST)

        wanted_outputs = correction.add_(outputs)
        bias = branch.writer._parameters.get("bias")
        if bias is not None:
            wanted_outputs.sub_(bias)
        return Observation(seen.inputs, token_weights, wanted_outputs=wanted_outputs)

    def _finish_part(self) -> None:
        """Where a part ends in the projection that was just quantized, all that is left of it is that product."""
        if self._part_end is None:
            return
        module, inputs = self._part_end
        self._part_end = None
        part = self._structure.part_ended_by[module]
        for batch in self._quantized.batches:
            if batch in inputs:
                self._finished_outputs[part, batch] = module(inputs[batch])

    def _run_until(self, module: nn.Module, batch: int) -> tuple[Any, ...] | None:
        """Run the quantized layer as far as the module. Return its arguments, if it is reached."""
        reached: list[tuple[Any, ...]] = []

        def stop(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            reached.append((*arguments, *keywords.values()))
            raise StopForward

        with self._reusing_finished_parts(batch), ExitStack() as hooks, suppress(StopForward):
            hooks.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True))
            for branch in self._branches:
                hooks.enter_context(branch.register_forward_hook(partial(self._add_to_drift, batch)))
            self._quantized.run(self._layer, batch)
        return reached.pop() if reached else None

    def _add_to_drift(self, batch: int, module: nn.Module, _: Any, output: Any) -> None:
        if (module, batch) in self._in_drift:
            return
        self._in_drift.add((module, batch))
        drift = self._drift[batch]
        error = self._original_outputs[module, batch].float().sub_(first_tensor(output))
        self._drift[batch] = drift.add_(error.view_as(drift), alpha=self._branches[module].multiplier)

    @contextmanager
    def _reusing_finished_parts(self, batch: int) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self._structure.parts:
                stack.enter_context(forward_replaced(part, partial(self._run_part, part, part.forward, batch)))
            yield

    def _run_part(self, part: nn.Module, forward: Any, batch: int, *arguments: Any, **keywords: Any) -> Any:
        if (part, batch) in self._finished_outputs:
            wrap = self._structure.parts[part]
            return wrap(self._finished_outputs[part, batch])
        output = forward(*arguments, **keywords)
        self._finished_outputs[part, batch] = first_tensor(output)
        return output

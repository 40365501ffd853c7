"""Running one layer on both the original model's hidden states and the quantized model's, to see what its
projections get, and what they should give."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._calibration.repair import Observation
from fewbits._calibration.structure import Branch, Structure, is_linear
from fewbits._calibration.token_weights import HEAVIEST, by_stream_size, capped, with_sinks_raised
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer, StopForward, first_tensor, forward_replaced
from fewbits._engines.transformers.scratch import Activations, Scratch

#: Channel scales take a high root of the powers, so these need few tokens.
_BATCHES_FOR_POWERS = 2


class Observer:
    """The quantized flow runs the layer once for each group, as far as that group. A part of the layer that has run to
    its end is final, so its output is kept, and stands in for it from then on."""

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
        """Runs the layer as it is, which moves the `original` flow past it."""
        self._layer, self._structure, self._quantized, self._scratch = layer, structure, quantized, scratch
        self._branches = {branch.module: branch for branch in structure.branches}
        self._writers = {branch.writer: branch for branch in structure.branches if branch.writer is not None}
        #: By module and batch, in the original: each branch's and writer's output, and each other group's input.
        self._inputs, self._outputs = Activations(scratch), Activations(scratch)
        #: By part and batch, in the quantized model.
        self._finished = Activations(scratch)
        #: By batch: the original residual stream minus the quantized one, up to the next branch.
        self._drift, self._token_weights = Activations(scratch), Activations(scratch)
        self._drifted: set[tuple[nn.Module, int]] = set()
        self._last_inputs: tuple[nn.Module, Activations] | None = None
        #: For each linear layer, the weighted sum of squares of each input column, on the first few batches.
        self.powers: dict[nn.Module, torch.Tensor] = {}
        self._samples = Activations(scratch) if keeps_samples else None
        #: What a linear layer's inputs have been divided by since the original ran.
        self.input_scales: dict[nn.Module, torch.Tensor] = {}
        for batch in original.batches:
            self._record(original, batch)

    def observe(self, group: list[nn.Module]) -> Iterator[Observation]:
        """Groups must be observed in their order, each once all before it have their final weights."""
        for batch, arguments, seen in self.calls(group[0]):
            if group[0] in self._writers and len(group) == 1 and seen.weights is not None:
                seen = self._with_wanted_outputs(seen, self._writers[group[0]], batch)
            if self._last_inputs is not None:
                self._last_inputs[1][batch] = arguments[0]
            yield seen

    def calls(self, module: nn.Module) -> Iterator[tuple[int, tuple[Any, ...], Observation]]:
        """For each batch that reaches the module: its arguments, and the first as an observation."""
        self._finish_part()
        if module in self._structure.part_ended_by:
            self._last_inputs = module, Activations(self._scratch)
        for batch in self._quantized.batches:
            arguments = self._run(batch, module)
            if not arguments or not arguments[0].numel():
                continue
            inputs = arguments[0].flatten(0, -2)
            weights = self._token_weights[batch] if self._branches else torch.ones(len(inputs), 1)
            original = self._inputs[module, batch].flatten(0, -2) if (module, batch) in self._inputs else None
            if original is not None and module in self.input_scales:
                original = original.div_(self.input_scales[module])
            # An expert of its own module gets only some of the tokens, and others than it got in the original.
            if len(inputs) != self._quantized.tokens[batch].numel():
                yield batch, arguments, Observation(inputs)
            else:
                is_same = original is not None and original.shape == inputs.shape
                yield batch, arguments, Observation(inputs, weights, original if is_same else None)

    def samples(self, group: list[nn.Module]) -> Observation:
        """The original inputs that gave its `powers`."""
        kept = self._samples
        assert kept is not None
        batches = [batch for batch in range(_BATCHES_FOR_POWERS) if (group[0], batch) in kept]
        return Observation(
            torch.cat([kept[group[0], each] for each in batches]), torch.cat([kept[each] for each in batches])
        )

    def finish(self) -> None:
        """Move the quantized flow past the layer."""
        self._finish_part()
        for batch in self._quantized.batches:
            self._run(batch, None)

    def _record(self, original: HiddenStates, batch: int) -> None:
        groups, given = {group[0]: group for group in self._structure.groups}, dict[nn.Module, torch.Tensor]()

        def keep_input(module: nn.Module, arguments: tuple[Any, ...]) -> None:
            if batch < _BATCHES_FOR_POWERS and is_linear(module):
                given[module] = arguments[0].flatten(0, -2)
            if (module, batch) not in self._inputs and (module not in self._writers or len(groups[module]) > 1):
                self._inputs[module, batch] = arguments[0]

        def keep_output(module: nn.Module, _: Any, output: Any) -> None:
            self._outputs[module, batch] = first_tensor(output)

        with ExitStack() as hooks:
            for module in groups:
                hooks.enter_context(module.register_forward_pre_hook(keep_input))
            for module in {*self._branches, *(w for w, branch in self._writers.items() if branch.gains is not None)}:
                hooks.enter_context(module.register_forward_hook(keep_output))
            before, after = original.hidden[batch], original.run(self._layer, batch)
        original.hidden[batch] = after
        weights = by_stream_size(before, after)
        if self._branches:
            self._token_weights[batch] = with_sinks_raised(weights, before)
            self._drift[batch] = before.sub_(self._quantized.hidden[batch])
        # A sample's first token can be huge.
        weights[:: original.tokens[batch].shape[1]] = 0
        for module, rows in given.items():
            if len(rows) == len(weights):
                if self._samples is not None:
                    self._samples[module, batch], self._samples[batch] = rows, weights
                power = (rows * weights).square_().sum(0) + self.powers.get(module, 0)
                self.powers |= dict.fromkeys(groups[module], power)

    def _with_wanted_outputs(self, seen: Observation, branch: Branch, batch: int) -> Observation:
        assert branch.writer is not None and seen.weights is not None
        change, weights = self._drift[batch].flatten(0, -2).div_(branch.multiplier), seen.weights
        # An attention sink's drift is as huge as its stream, and making up for that would spoil every other token.
        change *= capped(weights, change) / weights
        outputs = self._outputs[branch.module if branch.gains is None else branch.writer, batch].flatten(0, -2)
        if branch.gains is not None:
            # Back through the norm. A channel that it all but shuts cannot make up for anything.
            size, gains = outputs.float().square().mean(1, keepdim=True).sqrt(), branch.gains
            change *= size * (gains / (gains.square() + 0.1 * gains.square().median()).clamp(min=1e-30))
            weights = (weights * (size.median() / size).nan_to_num(1)).clamp(max=HEAVIEST)
        bias = branch.writer._parameters.get("bias")
        return Observation(seen.inputs, weights, None, change.add_(outputs).sub_(0 if bias is None else bias))

    def _finish_part(self) -> None:
        """Where a part ends in the projection that was just quantized, all that is left of it is that product."""
        if self._last_inputs is not None:
            (module, inputs), self._last_inputs = self._last_inputs, None
            for batch in (batch for batch in self._quantized.batches if batch in inputs):
                self._finished[self._structure.part_ended_by[module], batch] = module(inputs[batch])

    def _run(self, batch: int, until: nn.Module | None) -> tuple[Any, ...] | None:
        """The arguments that `until` gets. With None, run the whole layer, and keep its output."""
        reached: list[tuple[Any, ...]] = []

        def stop(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            reached.append((*arguments, *keywords.values()))
            raise StopForward

        def follow_drift(module: nn.Module, _: Any, output: Any) -> None:
            if (module, batch) not in self._drifted:
                self._drifted.add((module, batch))
                drift, gap = self._drift[batch], self._outputs[module, batch].float().sub_(first_tensor(output))
                self._drift[batch] = drift.add_(gap.view_as(drift), alpha=self._branches[module].multiplier)

        with ExitStack() as hooks, suppress(StopForward):
            for part in self._structure.parts:
                hooks.enter_context(forward_replaced(part, partial(self._run_part, part, part.forward, batch)))
            if until is None:
                self._quantized.hidden[batch] = self._quantized.run(self._layer, batch)
                return None
            hooks.enter_context(until.register_forward_pre_hook(stop, with_kwargs=True))
            for module in self._branches:
                hooks.enter_context(module.register_forward_hook(follow_drift))
            self._quantized.run(self._layer, batch)
        return reached.pop() if reached else None

    def _run_part(self, part: nn.Module, forward: Any, batch: int, *arguments: Any, **keywords: Any) -> Any:
        if (part, batch) not in self._finished:
            self._finished[part, batch] = first_tensor(result := forward(*arguments, **keywords))
            return result
        return self._structure.parts[part](self._finished[part, batch])

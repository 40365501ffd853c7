"""Running one layer on a quantized model's hidden states, to see what its projections get and should give."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._calibration.original_pass import OriginalPass
from fewbits._calibration.repair import Observation
from fewbits._calibration.structure import Branch
from fewbits._calibration.token_weights import HEAVIEST, cap_drift
from fewbits._engines.transformers.hidden_states import HiddenStates, StopForward, first_tensor, forward_replaced
from fewbits._engines.transformers.scratch import Activations, Scratch


class Observer:
    """The quantized model runs the layer once for each group, as far as that group.

    A part of the layer that has run to its end is final, so its output is kept, and stands in for it from then on.
    """

    def __init__(self, original: OriginalPass, quantized: HiddenStates, scratch: Scratch) -> None:
        self.original = original
        self._layer = original.layer
        self._structure = original.structure
        self._branches = original.branches
        self._quantized = quantized
        self._scratch = scratch

        #: By part and batch, in the quantized model.
        self._finished_outputs = Activations(scratch)
        #: The projection that is being observed, if it ends a part, and its inputs by batch.
        self._part_end: tuple[nn.Module, Activations] | None = None
        #: By batch: the original residual stream minus the quantized one, up to the next branch.
        self._drift = Activations(scratch)
        #: The branches, each with a batch, whose own error is in the drift already.
        self._in_drift: set[tuple[nn.Module, int]] = set()
        #: What a linear layer's inputs have been divided by since the original ran.
        self.input_scales: dict[nn.Module, torch.Tensor] = {}
        if self._branches:
            for batch in quantized.batches:
                self._drift[batch] = original.stream_before[batch].sub_(quantized.hidden[batch])

    def observe(self, group: list[nn.Module]) -> Iterator[Observation]:
        """Yield what a group gets. Observe groups in their order, each once all before it have their final weights."""
        module = group[0]
        for batch, arguments, seen in self.calls(module):
            if self.original.is_lone_writer(module) and seen.token_weights is not None:
                seen = self._with_wanted_outputs(seen, self.original.writers[module], batch)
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

    def finish(self) -> None:
        """Move the quantized model's hidden states past the layer."""
        self._finish_part()
        for batch in self._quantized.batches:
            with self._reusing_finished_parts(batch):
                self._quantized.hidden[batch] = self._quantized.run(self._layer, batch)

    def _observation(self, module: nn.Module, batch: int, inputs: torch.Tensor) -> Observation:
        # An expert of its own module gets only some of the tokens, and others than it got in the original.
        if len(inputs) != self._quantized.tokens[batch].numel():
            return Observation(inputs)
        token_weights = self.original.token_weights[batch] if self._branches else torch.ones(len(inputs), 1)
        if (module, batch) not in self.original.inputs:
            return Observation(inputs, token_weights)
        original_inputs = self.original.inputs[module, batch].flatten(0, -2)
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
            outputs = self.original.outputs[branch.module, batch].flatten(0, -2)
        else:
            # Go back through the norm. A channel that it all but shuts cannot make up for anything.
            outputs = self.original.outputs[branch.writer, batch].flatten(0, -2)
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
        error = self.original.outputs[module, batch].float().sub_(first_tensor(output))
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

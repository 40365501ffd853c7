"""Quantizing a language model's projections in the order that they run, on the inputs that they will really get.

All samples go through the model once. Each decoder layer runs twice: as it was, on the original model's hidden states,
and then on the quantized model's, with each projection quantized just as its input arrives.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._calibration.gptq import Moments, round_weight, rounding_block
from fewbits._formats import Scheme
from fewbits._llm.language import LanguageModel
from fewbits._ops import Quantized, dequantize

#: How far a weight moves toward making up for the error so far.
_REPAIR = 0.5
#: Added to the diagonal of the inputs' second moments, as a share of its mean. It keeps what is learnt from a few
#: thousand tokens true of other text, and the matrix invertible.
_DAMPING = 0.4
#: Keeps a token whose stream is nearly zero from outweighing all others.
_HEAVIEST_TOKEN = 10


class Request(NamedTuple):
    scheme: Scheme
    tensor_scale: float | None


def calibrate(
    model: LanguageModel, requests: Mapping[str, Request], progress: Callable[[int, int], object]
) -> dict[str, Quantized]:
    """The requested weights that belong to linear layers and were run. Steps left out go in the model's notes."""
    walk = _Walk(model, requests, progress)
    with model.running(), ExitStack() as hooks:
        hooks.callback(model.replaced.clear)
        for layer in _decoder_layers(model.model):
            hooks.callback(layer.__dict__.pop, "forward")
            layer.forward = partial(walk.run_layer, layer, layer.forward)
        for name, module in model.projections(requests).items():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(partial(walk.quantize, name), prepend=True))
        model.hidden(model.samples)
    if walk.unrepaired:
        model.notes.append(
            f"{walk.unrepaired} projections are not in layers that add attention and an MLP to a residual stream, so "
            "they were rounded with feedback, but did not repair earlier error."
        )
    return walk.results


class _Original(NamedTuple):
    """What the layer that is being quantized did in the original model."""

    outputs: dict[nn.Module, torch.Tensor]
    #: The projections whose outputs are added to the residual stream.
    writers: list[nn.Module]
    #: The original residual stream minus the quantized one, as far as the layer has got.
    drift: torch.Tensor
    #: What each token counts for. A norm divides by the stream's size, so error matters less where that is large.
    weights: torch.Tensor


class _Input:
    """One input, which several projections may share."""

    def __init__(self, given: torch.Tensor, weights: torch.Tensor | None) -> None:
        self.given, self.rows = given, given.flatten(0, -2)
        # An expert gets only some of the tokens.
        self.weights = weights if weights is not None and len(weights) == len(self.rows) else None
        if self.weights is not None:
            self.rows = self.rows * self.weights
        products = _second_moments(self.rows)
        #: The unit in which the mean of the diagonal is 1. An input of zeros has none.
        self.unit = float(products.diagonal().mean()) or 1.0
        self.products = products.div_(self.unit)
        if not self.products.isfinite().all():
            raise ValueError("the model gives NaN or infinity on this text, so it cannot be calibrated")
        self._factored: dict[int, Moments] = {}

    def moments(self, block: int) -> Moments:
        if block not in self._factored:
            damped = self.products.clone()
            damped.diagonal().add_(_DAMPING)
            self._factored = {block: Moments(damped, block)}
        return self._factored[block]

    def repaired(self, weight: torch.Tensor, wanted: torch.Tensor, moments: Moments) -> torch.Tensor:
        """The weight, moved toward the least-squares fit of the `wanted` outputs."""
        wanted = wanted.flatten(0, -2)
        if self.weights is not None:
            wanted = wanted * self.weights
        shortfall = (self.rows.T @ wanted).div_(self.unit).addmm_(self.products, weight.T, alpha=-1)
        return weight + _REPAIR * moments.solve(shortfall).T


class _Walk:
    def __init__(
        self, model: LanguageModel, requests: Mapping[str, Request], progress: Callable[[int, int], object]
    ) -> None:
        self.model, self.requests, self.progress = model, requests, progress
        self.results: dict[str, Quantized] = {}
        self.unrepaired = 0
        self._is_recording = False
        self._original: _Original | None = None
        self._input: _Input | None = None
        #: The last layer's output in the quantized model, and in the original.
        self._streams: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None)

    def run_layer(self, layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not arguments or not torch.is_tensor(hidden := arguments[0]):
            return forward(*arguments, **keywords)
        before = self._streams[1] if hidden is self._streams[0] else hidden
        assert before is not None
        after = self._record(layer, lambda: forward(before.clone(), *arguments[1:], **keywords), before, hidden)
        with ExitStack() as hooks:
            for writer in self._original.writers if self._original else ():
                hooks.enter_context(writer.register_forward_hook(self._follow_drift))
            result = forward(*arguments, **keywords)
        self._streams, self._original, self._input = (_hidden_in(result), after), None, None
        return result

    def quantize(self, name: str, module: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        if self._is_recording or name in self.results or not arguments[0].numel():
            return
        if self._input is None or self._input.given is not arguments[0]:
            self._input = None  # So that two are never held.
            self._input = _Input(arguments[0], self._original.weights if self._original else None)
        (scheme, tensor_scale), stored = self.requests[name], module.get_parameter("weight")
        weight, moments = stored.float(), self._input.moments(rounding_block(scheme, stored.shape[1]))
        if (wanted := self._wanted(module, arguments[0])) is not None:
            weight = self._input.repaired(weight, wanted, moments)
        self.unrepaired += wanted is None
        self.results[name] = result = round_weight(weight, moments, scheme, tensor_scale)
        self.model.replaced[id(stored)] = lambda: torch.from_numpy(dequantize(result))
        self.progress(len(self.results), len(self.requests))

    def _record(
        self, layer: nn.Module, run: Callable[[], Any], before: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        """Run the original layer, and keep what repair needs if its structure allows that."""
        outputs: dict[nn.Module, torch.Tensor] = {}
        with ExitStack() as hooks:
            for module in layer.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(
                        module.register_forward_hook(lambda m, _, output: outputs.__setitem__(m, output))
                    )
            self._is_recording = True
            after = _hidden_in(run())
            self._is_recording = False
        # The last projection to run in each part of the layer is taken for a writer, and then the sum is checked.
        parts = [[m for m in outputs if m in set(part.modules())] for part in layer.children()]
        writers = [part[-1] for part in parts if part and outputs[part[-1]].shape == after.shape]
        if writers and before.shape == after.shape:
            added = sum(outputs[writer] for writer in writers)
            if (before + added - after).norm() <= 1e-3 * (after - before).norm():
                size = torch.maximum(before.norm(dim=-1), after.norm(dim=-1)).reshape(-1, 1)
                weights = (size.median() / size).nan_to_num(1).clamp(max=_HEAVIEST_TOKEN)
                self._original = _Original(outputs, writers, before - hidden, weights)
        return after

    def _wanted(self, module: nn.Module, given: torch.Tensor) -> torch.Tensor | None:
        """The product of input and weight that would bring the quantized model back to the original."""
        wanted = self._original.outputs.get(module) if self._original else None
        if self._original is None or wanted is None or wanted.shape[:-1] != given.shape[:-1]:
            return None
        if module in self._original.writers:
            wanted = wanted + self._original.drift
        else:
            del self._original.outputs[module]
        return wanted if module.bias is None else wanted - module.bias  # type: ignore[operator]

    def _follow_drift(self, writer: nn.Module, _: Any, output: torch.Tensor) -> None:
        assert self._original is not None
        self._original.drift.add_(self._original.outputs[writer]).sub_(output)


def _decoder_layers(model: nn.Module) -> list[nn.Module]:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(dict.fromkeys(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=())))


def _hidden_in(output: Any) -> torch.Tensor:
    return output if torch.is_tensor(output) else output[0]


def _second_moments(rows: torch.Tensor, step: int = 256) -> torch.Tensor:
    """rows^T rows, computing only the part on and above the diagonal."""
    products = torch.zeros(rows.shape[1], rows.shape[1])
    for start in range(0, len(products), step):
        band = rows[:, start : start + step].T @ rows[:, start:]
        products[start:, start : start + step], products[start : start + step, start:] = band.T, band
    return products

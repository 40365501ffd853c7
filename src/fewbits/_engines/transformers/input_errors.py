"""Predicting the KL of rounding each projection's input alone, within the backward pass that does so for weights.

With g the gradient at an input and d its rounding error, that is the sum of the squares of g * d, over twice the number
of tokens: the errors of different values are taken to be independent.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from fewbits._checkpoints.runtime_rounding import ActivationQuantizer
from fewbits._engines.precision import running
from fewbits._engines.transformers.activations import fake_quantize_activations, static_quantizer
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.hook_points import HookPoint, hook_points_in, hooked, peaks_at
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.scratch import Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._formats import ActivationScheme


class InputError(NamedTuple):
    kl: float
    #: The mean over tokens of the squared error over the signal, so that no huge token hides the others.
    noise: float


def _zero() -> torch.Tensor:
    return torch.zeros((), dtype=torch.float64)


@dataclass
class _Sums:
    """Over the tokens that passed one hook point. They stay on the device, so that it need not wait."""

    loss: torch.Tensor = field(default_factory=_zero)
    noise: torch.Tensor = field(default_factory=_zero)
    tokens: torch.Tensor = field(default_factory=_zero)


class InputErrors:
    def __init__(
        self,
        stream: LayerStream,
        names: Collection[str],
        scheme: ActivationScheme,
        tokens: torch.Tensor,
        scratch: Scratch,
    ) -> None:
        """A static scheme takes a forward pass here, for its scales."""
        self._stream = stream
        self._names = names
        self._scheme = scheme
        self._tokens = tokens.numel()
        self._names_at: dict[HookPoint, list[str]] = {}
        self._sums: dict[HookPoint, _Sums] = {}
        self._peaks: dict[HookPoint, float] = {}
        if scheme.is_static:
            with running(stream.device):
                states = stream.start(in_batches(tokens), scratch)
                for layer in stream.layers():
                    points = hook_points_in(stream, layer, names)
                    self._peaks |= peaks_at(stream, points, partial(states.advance, layer))

    def watching(self, layer: Layer) -> AbstractContextManager[None]:
        """Run the layer's backward pass within this."""
        names_at = hook_points_in(self._stream, layer, self._names)
        self._names_at |= names_at
        return hooked(self._stream, {point: partial(self._watch, point) for point in names_at})

    def by_name(self) -> dict[str, InputError]:
        """Experts that are stored one by one get equal shares of their stack's KL."""
        errors: dict[str, InputError] = {}
        for point, sums in self._sums.items():
            names = self._names_at[point]
            kl = float(sums.loss) / (2 * self._tokens * len(names))
            noise = float(sums.noise) / max(float(sums.tokens), 1)
            errors |= dict.fromkeys(names, InputError(kl, noise))
        return errors

    def _watch(self, point: HookPoint, values: torch.Tensor) -> torch.Tensor:
        if point in self._peaks:
            quantizer = static_quantizer(self._scheme, self._peaks[point])
        else:
            quantizer = ActivationQuantizer(self._scheme)
        inputs = values.detach()
        squared_errors = fake_quantize_activations(quantizer, inputs).sub_(inputs).square_()
        signal = inputs.square().sum(-1)
        has_signal = signal > 0
        sums = self._sums.setdefault(point, _Sums())
        sums.noise += (squared_errors.sum(-1) / signal)[has_signal].sum()
        sums.tokens += has_signal.sum()

        def add_loss(gradient: torch.Tensor) -> None:
            sums.loss += (gradient.square() * squared_errors).sum()

        # A view of its own gets only this reader's gradient.
        view = values.view_as(values)
        if view.requires_grad:
            view.register_hook(add_loss)
        return view

"""Predicting the KL of rounding each projection's input alone, within the backward pass that does so for weights.

With g the gradient at an input and d its rounding error, that is the sum of the squares of g * d, over twice the number
of tokens: the errors of different values are taken to be independent.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch

from fewbits._checkpoints.runtime_rounding import Rounded
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.hook_points import HookPoint, hook_points_in, hooked, peaks_at
from fewbits._engines.transformers.products import running
from fewbits._engines.transformers.rounding import rounded, static_quantizer
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.scratch import Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._formats import ActivationScheme


class InputError(NamedTuple):
    kl: float
    #: The mean over tokens of the squared error over the signal, so that no huge token hides the others.
    noise: float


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
        self._stream, self._names, self._scheme, self._tokens = stream, names, scheme, tokens.numel()
        self._taps: dict[HookPoint, list[str]] = {}
        #: The sum for the KL, the sum of the tokens' noise, and their number.
        self._sums: dict[HookPoint, torch.Tensor] = {}
        self._peaks: dict[HookPoint, float] = {}
        if scheme.is_static:
            with running(stream.device):
                flow = stream.start(in_batches(tokens), scratch)
                for layer in stream.layers():
                    self._peaks |= peaks_at(stream, hook_points_in(stream, layer, names), partial(flow.advance, layer))

    def watching(self, layer: Layer) -> AbstractContextManager[None]:
        """For the layer's backward pass."""
        self._taps |= (taps := hook_points_in(self._stream, layer, self._names))
        return hooked(self._stream, {tap: partial(self._watch, tap) for tap in taps})

    def by_name(self) -> dict[str, InputError]:
        """Experts that are stored one by one get equal shares of their stack's KL."""
        found: dict[str, InputError] = {}
        for tap, sums in self._sums.items():
            loss, noise, count = sums.tolist()
            error = InputError(loss / (2 * self._tokens * len(self._taps[tap])), noise / max(count, 1))
            found |= dict.fromkeys(self._taps[tap], error)
        return found

    def _watch(self, tap: HookPoint, values: torch.Tensor) -> torch.Tensor:
        how = static_quantizer(self._scheme, self._peaks[tap]) if tap in self._peaks else Rounded(self._scheme)
        sums, given = self._sums.setdefault(tap, torch.zeros(3).double()), values.detach()
        squares, signal = rounded(how, given).sub_(given).square_(), given.square().sum(-1)
        sums[1:] += torch.stack([(squares.sum(-1) / signal)[signal > 0].sum(), (signal > 0).sum()])

        def add(gradient: torch.Tensor) -> None:
            sums[0] += (gradient.square() * squares).sum()

        # A view of its own gets only this reader's gradient.
        own = values.view_as(values)
        if own.requires_grad:
            own.register_hook(add)
        return own

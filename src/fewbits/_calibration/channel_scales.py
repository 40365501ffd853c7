"""Scaling a projection's input columns, and undoing that in whatever makes its input, so that rounding does less harm.

The method is that of AWQ, "Activation-aware Weight Quantization" (Lin and others, 2023), without its search. The
layer's function does not change.
"""

from collections.abc import Callable, Collection

import torch
from torch import nn

from fewbits._architectures import Fold
from fewbits._calibration.gradients import GradientMoments
from fewbits._calibration.observing import Observer
from fewbits._calibration.smoothing import smoothing_scales
from fewbits._checkpoints.runtime_rounding import RuntimeRounding
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.stream import LayerStream

#: A column's scale is its input's power to the first of these, over its own power to the second. The first is below
#: AWQ's, since GPTQ already spares the columns whose inputs are strong.
_INPUT_EXPONENT, _COLUMN_EXPONENT = 0.15, 0.3
#: Added to each input's power, as a share of their mean, so that a quiet channel is not scaled away.
_FLOOR = 0.05


class ChannelScales:
    """Changes the loaded layer. Only projections among `names`, which are about to be quantized, are touched."""

    def __init__(
        self,
        stream: LayerStream,
        layer: Layer,
        folds: list[Fold],
        names: Collection[str],
        rounding: RuntimeRounding,
        gradients: GradientMoments,
    ) -> None:
        self._rounding, self._gradients = rounding, gradients
        stored = stream.checkpoint
        wanted = [name for fold in folds for name in (fold.source, _bias_of(fold), *fold.consumers) if name in stored]
        located = {name: at for name, at in stream.locations(layer, wanted).items() if at.expert is None}
        self._held = {name: stream.model.get_parameter_or_buffer(at.parameter) for name, at in located.items()}
        self._modules = {name: stream.module_at(at) for name, at in located.items()}
        free = {name for name, held in self._held.items() if name in names or held.ndim == 1}
        self._stored, self._folds = stored, [fold for fold in folds if free.issuperset((fold.source, *fold.consumers))]
        #: The norms and biases that changed, in their stored dtypes.
        self.vectors: dict[str, torch.Tensor] = {}
        #: For projections that make another's input: what their rows were divided by.
        self.row_scales: dict[str, torch.Tensor] = {}

    def apply(self, observer: Observer, groups: list[list[nn.Module]], probe: Callable[[], torch.Tensor]) -> None:
        """`probe` gives what the layer adds to a few hidden states, in float32."""
        expected = probe()
        for fold in self._folds:
            source, readers = (
                self._held[fold.source][fold.first_row :],
                [self._modules[name] for name in fold.consumers],
            )
            found = fold.channel_of_column(len(source), self._stored.config)
            # A further reader, such as the indexer of sparse attention, may show only on more tokens than the probe's.
            group = next((group for group in groups if set(group) == set(readers)), None)
            if found is None or readers[0] not in observer.powers or group is None:
                continue
            # `diff` looks for scales between two projections only in a layer whose norms have changed.
            if source.ndim > 1 and not self.vectors:
                continue
            channels = torch.tensor(found)
            if (inputs := self._rounding.get(fold.consumers[0])) and inputs.is_integer:
                seen, costs = observer.samples(group), self._costs(fold.consumers)
                scales = smoothing_scales(seen, *costs, channels, is_static=inputs.is_static)
            else:
                scales = _scales(observer.powers[readers[0]], [self._held[name] for name in fold.consumers], channels)
            # Gemma's norms multiply by one plus their weight. Running the layer tells, and proves the fold.
            for offset in (0, 1) if source.ndim == 1 else (0,):
                applied = self._try(fold, scales, channels, offset, lambda: _agree(probe(), expected))
                if applied is not None:
                    observer.input_scales |= dict.fromkeys(readers, applied)
                    break

    def _costs(self, consumers: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """The consumers' rows, each times what it counts for, and what an error in each of their inputs costs."""
        rows, costs = [], torch.zeros(self._held[consumers[0]].shape[1])
        for name in consumers:
            weight = self._held[name]
            weight = weight / weight.square().mean().sqrt().clamp(min=1e-30)
            blocks = self._gradients.blocks(name, self.row_scales.get(name))
            if blocks is None:
                rows.append(weight)
                costs += weight.square().sum(0)
                continue
            for block, part in zip(blocks, weight.split([*map(len, blocks)]), strict=True):
                rows.append(part * block.diagonal().sqrt()[:, None])
                costs += (block @ part * part).sum(0)
        return torch.cat(rows), costs

    def _try(
        self, fold: Fold, scales: torch.Tensor, channels: torch.Tensor, offset: int, is_unchanged: Callable[[], bool]
    ) -> torch.Tensor | None:
        """Apply a fold, and keep it if the layer still computes the same. Returns the columns' scales if so."""
        held, source, bias = self._held, self._held[fold.source][fold.first_row :], _bias_of(fold)
        vectors = {name: held[name].clone() for name in (fold.source, bias) if name in held and held[name].ndim == 1}
        if source.ndim == 1:
            # The norm is rounded to its stored dtype first, and the columns are scaled by what that really gives.
            rounded = self._as_stored(fold.source, (source + offset) / scales - offset).float()
            scales = (source + offset) / (rounded + offset)
            is_usable = scales.isfinite() & (scales > 0)
            scales = scales.where(is_usable, 1)
            source.copy_(rounded.where(is_usable, source))
        else:
            source.div_(scales[:, None])
        if bias in held:
            held[bias][fold.first_row :].div_(scales)
        for name in fold.consumers:
            held[name].mul_(scales[channels])

        if is_unchanged():
            for name in vectors:
                self.vectors[name] = self._as_stored(name, held[name])
                held[name].copy_(self.vectors[name])
            if source.ndim > 1:
                self.row_scales[fold.source] = torch.cat([torch.ones(fold.first_row), scales])
            return scales[channels]
        for name in fold.consumers:
            held[name].div_(scales[channels])
        for name, values in vectors.items():
            held[name].copy_(values)
        if source.ndim > 1:
            source.mul_(scales[:, None])
        return None

    def _as_stored(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return values.to(getattr(torch, self._stored[name].dtype), copy=True)


def _scales(power: torch.Tensor, consumers: list[torch.Tensor], channels: torch.Tensor) -> torch.Tensor:
    """One for each channel of the source, with a geometric mean of 1."""
    own = sum((1 / squares.mean(1).clamp(min=1e-30)) @ squares for squares in map(torch.square, consumers))
    power, own = (
        torch.zeros(int(channels.max()) + 1).index_add_(0, channels, each) for each in (power, torch.as_tensor(own))
    )
    logs = (
        _INPUT_EXPONENT * (power + _FLOOR * power.mean()).log() - _COLUMN_EXPONENT * (own + 1e-3 * own.mean()).log()
    ).nan_to_num(0, 0, 0)
    return (logs - logs.mean()).exp()


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool(((found - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1)).all())


def _bias_of(fold: Fold) -> str:
    return fold.source.removesuffix("weight") + "bias"

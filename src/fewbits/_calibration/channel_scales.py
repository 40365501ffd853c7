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
from fewbits._checkpoints.runtime_rounding import ActivationSchemes
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.stream import LayerStream

#: A column's scale is its input's power to this exponent. It is below AWQ's, since GPTQ already spares the columns
#: whose inputs are strong.
_INPUT_EXPONENT = 0.15
#: That is divided by the column's own power to this exponent.
_COLUMN_EXPONENT = 0.3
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
        activation_schemes: ActivationSchemes,
        gradients: GradientMoments,
    ) -> None:
        self._activation_schemes = activation_schemes
        self._gradients = gradients
        self._stored = stream.checkpoint

        involved = [name for fold in folds for name in (fold.source, _bias_of(fold), *fold.consumers)]
        self._loaded: dict[str, torch.Tensor] = {}
        self._modules: dict[str, nn.Module] = {}
        for name, location in stream.locations(layer, [name for name in involved if name in self._stored]).items():
            if location.expert is None:
                self._loaded[name] = stream.model.get_parameter_or_buffer(location.parameter)
                self._modules[name] = stream.module_at(location)
        changeable = {name for name, tensor in self._loaded.items() if name in names or tensor.ndim == 1}
        self._folds = [fold for fold in folds if changeable.issuperset((fold.source, *fold.consumers))]

        #: The norms and biases that changed, in their stored dtypes.
        self.vectors: dict[str, torch.Tensor] = {}
        #: For projections that make another's input: what their rows were divided by.
        self.row_scales: dict[str, torch.Tensor] = {}

    def apply(self, observer: Observer, groups: list[list[nn.Module]], probe: Callable[[], torch.Tensor]) -> None:
        """Apply each fold that leaves `probe` as it is. That gives what the layer adds to a few hidden states."""
        expected = probe()

        def is_unchanged() -> bool:
            return _agree(probe(), expected)

        for fold in self._folds:
            source = self._source_of(fold)
            is_norm = source.ndim == 1
            readers = [self._modules[name] for name in fold.consumers]
            channel_of_column = fold.channel_of_column(len(source), self._stored.config)
            # A further reader, such as the indexer of sparse attention, may show only on more tokens than the probe's.
            group = next((group for group in groups if set(group) == set(readers)), None)
            if channel_of_column is None or readers[0] not in observer.original.powers or group is None:
                continue
            # `diff` looks for scales between two projections only in a layer whose norms have changed.
            if not is_norm and not self.vectors:
                continue

            channels = torch.tensor(channel_of_column)
            scales = self._choose_scales(fold, observer, group, channels)
            # Gemma's norms multiply by one plus their weight. Running the layer tells, and proves the fold.
            offsets = (0, 1) if is_norm else (0,)
            for offset in offsets:
                column_scales = self._try_fold(fold, scales, channels, offset, is_unchanged)
                if column_scales is not None:
                    observer.input_scales |= dict.fromkeys(readers, column_scales)
                    break

    def _source_of(self, fold: Fold) -> torch.Tensor:
        """Return a view of the norm's weight, or of the projection's rows, that make the consumers' input."""
        return self._loaded[fold.source][fold.first_row :]

    def _choose_scales(
        self, fold: Fold, observer: Observer, group: list[nn.Module], channels: torch.Tensor
    ) -> torch.Tensor:
        first = fold.consumers[0]
        scheme = self._activation_schemes.get(first)
        if scheme and scheme.is_integer:
            rows, costs = self._rows_and_costs(fold.consumers)
            samples = observer.original.samples(group)
            return smoothing_scales(samples, rows, costs, channels, is_static=scheme.is_static)
        weights = [self._loaded[name] for name in fold.consumers]
        return _awq_scales(observer.original.powers[self._modules[first]], weights, channels)

    def _rows_and_costs(self, consumers: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the consumers' rows, each times what it counts for, and what an error in each input costs."""
        rows = []
        costs = torch.zeros(self._loaded[consumers[0]].shape[1])
        for name in consumers:
            weight = self._loaded[name]
            weight = weight / weight.square().mean().sqrt().clamp(min=1e-30)
            blocks = self._gradients.blocks(name, self.row_scales.get(name))
            if blocks is None:
                rows.append(weight)
                costs += weight.square().sum(0)
                continue
            rows_by_block = weight.split([len(block) for block in blocks])
            for block, block_rows in zip(blocks, rows_by_block, strict=True):
                rows.append(block_rows * block.diagonal().sqrt()[:, None])
                costs += (block @ block_rows * block_rows).sum(0)
        return torch.cat(rows), costs

    def _try_fold(
        self, fold: Fold, scales: torch.Tensor, channels: torch.Tensor, offset: int, is_unchanged: Callable[[], bool]
    ) -> torch.Tensor | None:
        """Apply a fold. If the layer still computes the same, return the columns' scales, and otherwise undo it."""
        loaded = self._loaded
        source = self._source_of(fold)
        is_norm = source.ndim == 1
        bias = _bias_of(fold)
        vectors = [name for name in (fold.source, bias) if name in loaded and loaded[name].ndim == 1]
        vectors_before = {name: loaded[name].clone() for name in vectors}

        if is_norm:
            scales = self._divide_norm(fold, scales, offset)
        else:
            source.div_(scales[:, None])
        if bias in loaded:
            loaded[bias][fold.first_row :].div_(scales)
        column_scales = scales[channels]
        for name in fold.consumers:
            loaded[name].mul_(column_scales)

        if is_unchanged():
            for name in vectors:
                self.vectors[name] = self._as_stored(name, loaded[name])
                loaded[name].copy_(self.vectors[name])
            if not is_norm:
                self.row_scales[fold.source] = torch.cat([torch.ones(fold.first_row), scales])
            return column_scales

        for name in fold.consumers:
            loaded[name].div_(column_scales)
        for name, values in vectors_before.items():
            loaded[name].copy_(values)
        if not is_norm:
            source.mul_(scales[:, None])
        return None

    def _divide_norm(self, fold: Fold, scales: torch.Tensor, offset: int) -> torch.Tensor:
        """Divide a norm's gains by the scales, and round it to its stored dtype. Return the scales that this gives."""
        norm = self._source_of(fold)
        gains = norm + offset
        rounded = self._as_stored(fold.source, gains / scales - offset).float()
        scales = gains / (rounded + offset)
        is_usable = scales.isfinite() & (scales > 0)
        norm.copy_(rounded.where(is_usable, norm))
        return scales.where(is_usable, 1)

    def _as_stored(self, name: str, values: torch.Tensor) -> torch.Tensor:
        return values.to(getattr(torch, self._stored[name].dtype), copy=True)


def _awq_scales(input_powers: torch.Tensor, weights: list[torch.Tensor], channels: torch.Tensor) -> torch.Tensor:
    """Return a scale for each channel of the source. Their geometric mean is 1."""
    column_powers = torch.zeros(len(channels))
    for weight in weights:
        # Every row counts the same, whatever its size.
        squares = weight.square()
        column_powers += (1 / squares.mean(1).clamp(min=1e-30)) @ squares

    of_inputs = _sums_by_channel(input_powers, channels)
    of_columns = _sums_by_channel(column_powers, channels)
    input_logs = (of_inputs + _FLOOR * of_inputs.mean()).log()
    column_logs = (of_columns + 1e-3 * of_columns.mean()).log()
    log_scales = (_INPUT_EXPONENT * input_logs - _COLUMN_EXPONENT * column_logs).nan_to_num(0, 0, 0)
    return (log_scales - log_scales.mean()).exp()


def _sums_by_channel(by_column: torch.Tensor, channels: torch.Tensor) -> torch.Tensor:
    return torch.zeros(int(channels.max()) + 1).index_add_(0, channels, by_column)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    errors = (found - expected).norm(dim=-1)
    return bool((errors <= 1e-3 * expected.norm(dim=-1)).all())


def _bias_of(fold: Fold) -> str:
    return fold.source.removesuffix("weight") + "bias"

"""Scaling a projection's input columns, and undoing that in whatever makes its input, so that rounding does less harm.

The method is that of AWQ, "Activation-aware Weight Quantization" (Lin and others, 2023), without its search. The
layer's function does not change.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from fewbits._architectures import Fold
from fewbits._calibration.observing import Observer
from fewbits._llm.products import exactly
from fewbits._llm.stream import Layer, LayerStream

#: A column's scale is its input's power to the first of these, over its own power to the second. The first is below
#: AWQ's, since GPTQ already spares the columns whose inputs are strong.
_INPUT_EXPONENT, _COLUMN_EXPONENT = 0.15, 0.3
#: Added to each input's power, as a share of their mean, so that a quiet channel is not scaled away.
_FLOOR = 0.05


class Rescaled(NamedTuple):
    #: The norms and biases that changed, in their stored dtypes.
    vectors: dict[str, torch.Tensor]
    #: For projections that make another's input: what their rows were divided by.
    row_scales: dict[str, torch.Tensor]


def rescale_channels(
    stream: LayerStream,
    layer: Layer,
    observer: Observer,
    folds: list[Fold],
    names: Collection[str],
    probe: Callable[[], Any],
) -> Rescaled:
    """Change the loaded layer. Only projections among `names`, which are about to be quantized, are touched.

    `probe` gives what the layer adds to a few hidden states, in float32.
    """
    wanted = [
        name for fold in folds for name in (fold.source, _bias_of(fold), *fold.consumers) if name in stream.checkpoint
    ]
    located = {name: at for name, at in stream.locations(layer, wanted).items() if at.expert is None}
    held = {name: stream.model.get_parameter_or_buffer(at.parameter) for name, at in located.items()}
    folds = [
        fold
        for fold in folds
        if all(name in held and (name in names or held[name].ndim == 1) for name in (fold.source, *fold.consumers))
    ]
    result = Rescaled({}, {})
    if not folds:
        return result
    with exactly(stream.device):
        expected = probe()
        for fold in folds:
            readers = [stream.module_at(located[name]) for name in fold.consumers]
            source, channels = (
                held[fold.source],
                fold.channel_of_column(len(held[fold.source]), stream.checkpoint.config),
            )
            # `diff` looks for scales between two projections only in a layer whose norms have changed.
            if channels is None or readers[0] not in observer.powers or (source.ndim > 1 and not result.vectors):
                continue
            scales = _scales(
                observer.powers[readers[0]], [held[name] for name in fold.consumers], torch.tensor(channels)
            )
            # Gemma's norms multiply by one plus their weight. Running the layer tells, and proves the fold.
            for offset in (0, 1) if source.ndim == 1 else (0,):
                applied = _try(
                    stream,
                    fold,
                    held,
                    scales,
                    torch.tensor(channels),
                    offset,
                    lambda: _agree(probe(), expected),
                    result,
                )
                if applied is not None:
                    observer.input_scales |= dict.fromkeys(readers, applied)
                    break
    return result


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


def _try(
    stream: LayerStream,
    fold: Fold,
    held: Mapping[str, torch.Tensor],
    scales: torch.Tensor,
    channels: torch.Tensor,
    offset: int,
    is_unchanged: Callable[[], bool],
    result: Rescaled,
) -> torch.Tensor | None:
    """Apply a fold, and keep it if the layer still computes the same. Returns the columns' scales if so."""
    source, bias = held[fold.source], held.get(_bias_of(fold))
    vectors = {
        name: held[name].clone() for name in (fold.source, _bias_of(fold)) if name in held and held[name].ndim == 1
    }
    if source.ndim == 1:
        # The norm is rounded to its stored dtype first, and the columns are scaled by what that really gives.
        stored = ((source + offset) / scales - offset).to(getattr(torch, stream.checkpoint[fold.source].dtype)).float()
        scales = (source + offset) / (stored + offset)
        is_usable = scales.isfinite() & (scales > 0)
        scales = scales.where(is_usable, 1)
        source.copy_(stored.where(is_usable, source))
    else:
        source.div_(scales[:, None])
    if bias is not None:
        bias.div_(scales)
    for name in fold.consumers:
        held[name].mul_(scales[channels])

    if is_unchanged():
        for name in vectors:
            result.vectors[name] = held[name].to(getattr(torch, stream.checkpoint[name].dtype), copy=True)
            held[name].copy_(result.vectors[name])
        result.row_scales.update({fold.source: scales} if source.ndim > 1 else {})
        return scales[channels]
    for name in fold.consumers:
        held[name].div_(scales[channels])
    for name, values in vectors.items():
        held[name].copy_(values)
    if source.ndim > 1:
        source.mul_(scales[:, None])
    return None


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool(((found - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1)).all())


def _bias_of(fold: Fold) -> str:
    return fold.source.removesuffix("weight") + "bias"

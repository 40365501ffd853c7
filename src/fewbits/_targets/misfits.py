"""Weights whose rows are not whole blocks stay unquantized. This tells when that is too much of a model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fewbits._formats import ACTIVATIONS, ActivationScheme, Scheme
from fewbits._targets.presets import SchemePreset
from fewbits._targets.target import Target
from fewbits._words import first_few

#: The share of the weights that may stay so. If another block would fit them, as much as adds half a bit a value.
_MOST_KEPT_IF_AVOIDABLE = 0.04
_MOST_KEPT = 0.5


class Weights(NamedTuple):
    """One tensor, which stands for `copies` that are alike."""

    name: str
    shape: Sequence[int]
    copies: int = 1


def why_block_misfits(
    weights: Sequence[Weights], scheme: Scheme, target: Target, activations: ActivationScheme | None = None
) -> str | None:
    """The refusal, if the file would be far from the size that `scheme` promises."""
    misfits = [each for each in weights if _has_misfit_rows(each, scheme, target)]
    if not misfits:
        return None
    share = _count(misfits) / _count(weights)
    fitting = _choice_that_fits(misfits, scheme, target, activations)
    if share <= (_MOST_KEPT_IF_AVOIDABLE if fitting else _MOST_KEPT):
        return None
    names = first_few([each.name for each in misfits], 1)
    cause = target.why_unsupported(misfits[0].name, misfits[0].shape, scheme)
    way_out = f"Use {fitting}, which fits" if fitting else "Choose another format"
    return (
        f"cannot quantize {names}, {share:.0%} of the weights: {cause}. "
        f"{way_out}, or keep them on purpose with --exclude"
    )


def _has_misfit_rows(weights: Weights, scheme: Scheme, target: Target) -> bool:
    reason = target.why_unsupported(weights.name, weights.shape, scheme)
    return reason is not None and any(reason == target.why_rows_unsupported(length, scheme) for length in weights.shape)


def _choice_that_fits(
    misfits: Sequence[Weights], scheme: Scheme, target: Target, activations: ActivationScheme | None
) -> str | None:
    """The same format in another block, with other activations if that cannot take these."""
    blocks = (128, 64, 32) if scheme.format.has_biases else (128, 64, 32, "row")
    for block in blocks:
        other = f"{scheme.format.name}:block={block}"
        if any(target.why_unsupported(each.name, each.shape, Scheme(other)) for each in misfits):
            continue
        if activations is None or activations.goes_with(Scheme(other)):
            return other
        if matching := [each for each in ACTIVATIONS.values() if each.goes_with(Scheme(other))]:
            return _preset_for(Scheme(other), matching[0], target) or f"{other} with --activations {matching[0].name}"
    return None


def _preset_for(weights: Scheme, activations: ActivationScheme, target: Target) -> str | None:
    for preset in target.presets.values():
        if isinstance(preset, SchemePreset) and (preset.weights, preset.activations) == (weights, activations):
            return preset.name
    return None


def _count(weights: Sequence[Weights]) -> int:
    return sum(each.copies * math.prod(each.shape) for each in weights)

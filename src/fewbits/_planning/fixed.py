"""The candidates of a request that leaves nothing to choose: one scheme for the whole model, or a finished plan."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fewbits._checkpoints import Tensor
from fewbits._formats import FloatType, Scheme
from fewbits._planning.plan import Plan
from fewbits._planning.request import Selection
from fewbits._planning.weights import (
    left_out_by_globs,
    nothing_to_quantize,
    pinned_floats,
    weights_to_quantize,
    why_converted,
    why_unplanned,
)
from fewbits._targets.misfits import Weights, why_block_misfits
from fewbits._targets.model import Outline
from fewbits._targets.presets import SchemePreset
from fewbits._targets.spelling import searching_by_default
from fewbits._targets.target import Target
from fewbits._words import first_few


class Fixed(NamedTuple):
    schemes: dict[str, Scheme]
    #: The weights that are only rounded to another float.
    dtypes: dict[str, FloatType]
    #: The reason for each weight that is not quantized, where its role is not the reason.
    kept: dict[str, str]


def by_scheme(model: Outline, request: Scheme | SchemePreset | FloatType, selection: Selection) -> Fixed:
    """What the target cannot hold is kept, unless it was asked for by name."""
    target = model.target
    tensors = weights_to_quantize(model, selection, embedding_and_head=target.quantizes_embedding_and_head)
    tensors = [tensor for tensor in tensors if model.writes(tensor.name) or selection.names(tensor.name)]
    named = _scheme_of_preset(request, tensors, target, selection) if isinstance(request, SchemePreset) else request
    schemes = {}
    dtypes = pinned_floats(model, selection)
    kept = left_out_by_globs(model, selection) | why_converted(dtypes)
    for tensor in tensors:
        own = target.fallback_for(model, tensor.name, named)
        if pin := selection.pinned.get(tensor.name):
            if isinstance(pin, Scheme):
                schemes[tensor.name] = pin
        elif isinstance(own, FloatType):
            dtypes[tensor.name] = own
            cause = ", as the rows are not whole blocks" if isinstance(named, Scheme) else ""
            kept[tensor.name] = f"converted to {own.name}{cause}"
        elif isinstance(named, Scheme):
            schemes[tensor.name] = own or named
    if not schemes and not dtypes:
        raise nothing_to_quantize(model)

    unsupported = _unsupported(model, schemes)
    if isinstance(named, Scheme):
        as_named = [name for name, scheme in schemes.items() if scheme == named and name not in selection.pinned]
        weights = [Weights(name, model.source[name].shape) for name in as_named]
        if refusal := why_block_misfits(weights, named, target, selection.activations.inputs):
            raise ValueError(refusal)
    is_nothing_left = len(unsupported) == len(schemes) and not dtypes
    for name, reason in unsupported.items():
        if is_nothing_left or selection.names(name):
            raise ValueError(f"cannot quantize {name}: {reason}")

    unsupported = _with_fused_weights(unsupported, schemes, target)
    schemes = {name: scheme for name, scheme in schemes.items() if name not in unsupported}
    _check_fused(schemes, target)
    return Fixed(schemes, dtypes, kept | unsupported)


def by_plan(model: Outline, plan: Plan, selection: Selection) -> Fixed:
    """A plan asks for each tensor by name, so what the target cannot hold is refused."""
    _check_is_for(model, plan)
    left_out = left_out_by_globs(model, selection)
    planned = {
        name: searching_by_default(scheme) for name, scheme in plan.schemes.items() if scheme and name not in left_out
    }
    schemes = {name: each for name, each in (planned | dict(selection.pinned)).items() if isinstance(each, Scheme)}
    dtypes = pinned_floats(model, selection)
    if not schemes and not dtypes:
        raise nothing_to_quantize(model)
    for name, reason in _unsupported(model, schemes).items():
        raise ValueError(f"cannot quantize {name}: {reason}")
    _check_fused(schemes, model.target)
    others = [tensor for tensor in model.source.tensors if tensor.name not in schemes and len(tensor.shape) > 1]
    kept = {tensor.name: why_unplanned(model, tensor) for tensor in others}
    return Fixed(schemes, dtypes, kept | left_out | why_converted(dtypes))


def _scheme_of_preset(preset: SchemePreset, tensors: list[Tensor], target: Target, selection: Selection) -> Scheme:
    """Only the weights that will get the scheme have a say in its block."""
    row_lengths = []
    for tensor in tensors:
        length = target.row_length(tensor.name, tensor.shape) if tensor.shape else 0
        alone = preset.scheme_for([length])
        if tensor.name not in selection.pinned and not target.why_unsupported(tensor.name, tensor.shape, alone):
            row_lengths.append(length)
    return preset.scheme_for(row_lengths)


def _unsupported(model: Outline, schemes: Mapping[str, Scheme]) -> dict[str, str]:
    """Return the reason for each weight that the target cannot hold in its scheme."""
    reasons = {}
    for name, scheme in schemes.items():
        tensor = model.source[name]
        if not tensor.dtype.startswith(("float", "bfloat")) or not all(tensor.shape):
            raise ValueError(f"{name} is empty or not floating point, so it cannot be quantized")
        if reason := model.target.why_unsupported(name, tensor.shape, scheme):
            reasons[name] = reason
    return reasons


def _with_fused_weights(unsupported: dict[str, str], names: Collection[str], target: Target) -> dict[str, str]:
    """Add the weights that are fused with those: a runtime would refuse a matrix of which only a part is quantized."""
    by_group = {target.fused_group(name): reason for name, reason in unsupported.items()}
    groups = {name: target.fused_group(name) for name in names}
    extended = {name: by_group[group] for name, group in groups.items() if group in by_group}
    return unsupported if len(extended) == len(names) else extended


def _check_fused(schemes: Mapping[str, Scheme], target: Target) -> None:
    firsts: dict[str, str] = {}
    for name, scheme in schemes.items():
        first = firsts.setdefault(target.fused_group(name), name)
        if schemes[first].format != scheme.format:
            raise ValueError(
                f"runtimes fuse {first} and {name}, so they need one format, not {schemes[first]} and {scheme}"
            )


def _check_is_for(model: Outline, plan: Plan) -> None:
    shapes = model.source.shapes
    other = f"the plan is for another model ({plan.source or '?'})"
    for name, scheme in plan.schemes.items():
        if name not in shapes and scheme is not None:
            raise ValueError(f"{other}: {model.source.label} has no {name}")
        if name in shapes and tuple(plan.shapes.get(name, shapes[name])) != shapes[name]:
            raise ValueError(f"{other}: it has {name} of shape {plan.shapes[name]}, not {shapes[name]}")
    projections = weights_to_quantize(model, Selection(), embedding_and_head=False)
    unlisted = [tensor.name for tensor in projections if len(tensor.shape) == 2 and tensor.name not in plan.schemes]
    if unlisted:
        raise ValueError(
            f'{other}: it lacks {first_few(unlisted, 1)}. To keep a tensor as it is, give it "scheme": null'
        )

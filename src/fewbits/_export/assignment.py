"""Which tensor gets which scheme, and why the others are kept. It is all settled before any work starts."""

from collections.abc import Mapping
from typing import NamedTuple

from fewbits._architectures import Role
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.selection import reason_to_leave_tensor_out, select
from fewbits._formats import ActivationScheme, FloatType, Scheme, as_scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan
from fewbits._targets.misfits import Weights, why_block_misfits
from fewbits._targets.target import Target
from fewbits._words import first_few


class Assignment(NamedTuple):
    schemes: dict[str, Scheme]
    #: Weights that are only rounded to another float.
    dtypes: dict[str, FloatType]
    #: The reason for each weight that stays as it is stored, where its role is not the reason.
    kept: dict[str, str]


def candidates(
    checkpoint: Checkpoint, target: Target, include: list[str], exclude: list[str], *, with_ends: bool = False
) -> list[Tensor]:
    """What is quantized when there is no plan: the projections, and whatever `include` gives by its exact name.

    `with_ends` adds the embedding and the head.
    """
    selected, role = select(checkpoint, include, exclude, {})[0], target.architecture.role
    weights = [t for t in selected if t.name in include or _is_weight(t, role(t.name), checkpoint.gguf is not None)]
    ends = (Role.EMBEDDING, Role.HEAD) if with_ends else ()
    chosen = [t for t in weights if t.name in include or role(t.name).is_projection or role(t.name) in ends]
    # A tower is kept for the sake of the language model. Where there is none, the tower is the model.
    return chosen or [tensor for tensor in weights if role(tensor.name) is Role.VISION and "embed" not in tensor.name]


def bytes_in_scheme(scheme: Scheme, tensor: Tensor, target: Target) -> int:
    axis = len(tensor.shape) - 1 - target.architecture.is_transposed(tensor.name)
    return stored_bytes(tensor.shape, axis, scheme)


def assign(
    checkpoint: Checkpoint,
    wanted: Scheme | FloatType | Plan,
    target: Target,
    include: list[str],
    exclude: list[str],
    activations: ActivationScheme | None = None,
) -> Assignment:
    """What the target cannot hold is kept, unless it was asked for by name, as a plan asks."""
    kept = {name: reason for name in checkpoint if (reason := reason_to_leave_tensor_out(name, include, exclude))}
    dtypes: dict[str, FloatType] = {}
    if isinstance(wanted, Plan):
        _check_plan(wanted, checkpoint, target)
        asked = {name: as_scheme(scheme) for name, scheme in wanted.schemes.items() if scheme and name not in kept}
        kept = {
            t.name: _why_unplanned(t, target) for t in checkpoint.tensors if t.name not in asked and len(t.shape) > 1
        } | kept
    else:
        asked, with_ends = {}, isinstance(wanted, FloatType) or wanted.format._is_ggml
        for tensor in candidates(checkpoint, target, include, exclude, with_ends=with_ends):
            adapted = target.fallback_for(tensor.name, tensor.shape, wanted) or wanted
            if isinstance(adapted, Scheme):
                asked[tensor.name] = adapted
            elif target.fallback_for(tensor.name, tensor.shape, wanted):
                dtypes[tensor.name], kept[tensor.name] = adapted, _why_converted(wanted, adapted)
    objections = {}
    for name, scheme in asked.items():
        tensor = checkpoint[name]
        if not tensor.dtype.startswith(("float", "bfloat")) or not all(tensor.shape):
            raise ValueError(f"{name} is empty or not floating point, so it cannot be quantized")
        if objection := target.why_unsupported(name, tensor.shape, scheme):
            objections[name] = objection
    if isinstance(wanted, Scheme):
        weights = [Weights(name, checkpoint[name].shape) for name in asked]
        if refusal := why_block_misfits(weights, wanted, target, activations):
            raise ValueError(refusal)
    for name, objection in objections.items():
        if isinstance(wanted, Plan) or name in include or (len(objections) == len(asked) and not dtypes):
            raise ValueError(f"cannot quantize {name}: {objection}")
    if not asked and not dtypes:
        raise ValueError(f"{checkpoint.label} has no linear layer's weight left to quantize")
    # A runtime would refuse a fused matrix of which only a part is quantized.
    spoiled = {target.fused_group(name): objection for name, objection in objections.items()}
    if any(target.fused_group(name) not in spoiled for name in asked):
        objections = {name: spoiled[group] for name in asked if (group := target.fused_group(name)) in spoiled}
    schemes = {name: scheme for name, scheme in asked.items() if name not in objections}
    _check_fused(schemes, target)
    return Assignment(schemes, dtypes, kept | objections)


def _why_converted(wanted: Scheme | FloatType, dtype: FloatType) -> str:
    return f"converted to {dtype.name}" + (", as the rows are not whole blocks" if isinstance(wanted, Scheme) else "")


def _why_unplanned(tensor: Tensor, target: Target) -> str:
    objections = [target.why_unsupported(tensor.name, tensor.shape, Scheme(scheme)) for scheme in target.menu]
    return str(objections[-1]) if all(objections) else "the plan gives no scheme"


def _is_weight(tensor: Tensor, role: Role, is_in_gguf: bool) -> bool:
    """In a GGUF, any stack of matrices is multiplied as one."""
    is_matrix = len(tensor.shape) in (2, 2 + is_in_gguf) and tensor.name.endswith(".weight")
    return is_matrix or (len(tensor.shape) == 3 and role is Role.EXPERT)


def _check_fused(schemes: Mapping[str, Scheme], target: Target) -> None:
    firsts: dict[str, str] = {}
    for name, scheme in schemes.items():
        if schemes[first := firsts.setdefault(target.fused_group(name), name)].format != scheme.format:
            raise ValueError(
                f"runtimes fuse {first} and {name}, so they need one format, not {schemes[first]} and {scheme}"
            )


def _check_plan(plan: Plan, checkpoint: Checkpoint, target: Target) -> None:
    shapes, other = checkpoint.shapes, f"the plan is for another model ({plan.source or '?'})"
    for name, scheme in plan.schemes.items():
        if name not in shapes and scheme is not None:
            raise ValueError(f"{other}: {checkpoint.label} has no {name}")
        if name in shapes and tuple(plan.shapes.get(name, shapes[name])) != shapes[name]:
            raise ValueError(f"{other}: it has {name} of shape {plan.shapes[name]}, not {shapes[name]}")
    matrices = (tensor.name for tensor in candidates(checkpoint, target, [], []) if len(tensor.shape) == 2)
    if unlisted := [name for name in matrices if name not in plan.schemes]:
        raise ValueError(
            f'{other}: it lacks {first_few(unlisted, 1)}. To keep a tensor as it is, give it "scheme": null'
        )

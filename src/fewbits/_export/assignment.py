"""Which tensor gets which scheme, checked against the target before any work starts."""

from collections.abc import Mapping

from fewbits._analysis.axes import input_axes
from fewbits._analysis.selection import idle_globs, reason_to_leave_out, select
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._formats import Scheme, as_scheme
from fewbits._planning import Plan, Target, fused_group, is_expert, reason_to_keep
from fewbits._words import counted, first_few


def projections(checkpoint: Checkpoint, target: Target, include: list[str], exclude: list[str]) -> list[Tensor]:
    """What is quantized when there is no plan."""
    tensors = select(checkpoint, include, exclude, {})[0]
    return [t for t in tensors if t.name in include or (target.takes(t.name, t.shape) and not reason_to_keep(t.name))]


def assign(
    checkpoint: Checkpoint, wanted: Scheme | Plan, target: Target, include: list[str], exclude: list[str]
) -> dict[str, Scheme]:
    if isinstance(wanted, Plan):
        _check_plan(wanted, checkpoint, target)
        planned = {name: as_scheme(scheme) for name, scheme in wanted.schemes.items() if scheme is not None}
        schemes = {name: scheme for name, scheme in planned.items() if not reason_to_leave_out(name, include, exclude)}
    else:
        schemes = {tensor.name: wanted for tensor in projections(checkpoint, target, include, exclude)}
    if not schemes:
        raise ValueError(f"{checkpoint.label} has no linear layer's weight left to quantize")
    tensors = [tensor for tensor in checkpoint.tensors if tensor.name in schemes]
    for tensor, axis in zip(tensors, input_axes(checkpoint, tensors, None), strict=True):
        if objection := target.objection(schemes[tensor.name], tensor.name, tensor.shape, axis):
            raise ValueError(objection)
        if not tensor.dtype.startswith(("float", "bfloat")) or not all(tensor.shape):
            raise ValueError(f"{tensor.name} is empty or not floating point, so it cannot be quantized")
    firsts: dict[str, str] = {}
    for name, scheme in schemes.items() if target.fuses else ():
        if schemes[first := firsts.setdefault(fused_group(name), name)].format != scheme.format:
            raise ValueError(
                f"runtimes fuse {first} and {name}, so they need one format, not {schemes[first]} and {scheme}"
            )
    return schemes


def notes_on(checkpoint: Checkpoint, schemes: Mapping[str, Scheme], target: Target, globs: list[str]) -> list[str]:
    notes, groups = [], set(map(fused_group, schemes))
    kept = [tensor for tensor in checkpoint.tensors if tensor.name not in schemes and len(tensor.shape) > 1]
    if kept:
        notes.append(f"Kept {counted(len(kept), 'weight')} as stored: {first_few([t.name for t in kept], 2)}.")
    if target.fuses and (apart := [tensor.name for tensor in kept if fused_group(tensor.name) in groups]):
        notes.append(f"A runtime that fuses projections will refuse {first_few(apart, 1)} beside quantized ones.")
    experts = {scheme.format: scheme for name, scheme in schemes.items() if is_expert(name)}
    if target.fuses and (len(experts) > 1 or any(map(target.misreads_experts, experts.values()))):
        notes.append(
            "Warning: transformers 5.27 loads experts wrongly, and silently, in nvfp4, mxfp8 or a mix of formats. "
            "For transformers, give them all mxfp4, int4, int8 or fp8_e4m3."
        )
    if idle := idle_globs(checkpoint, globs, {}):
        notes.append(f"No tensor matches {first_few([repr(glob) for glob in idle])}.")
    return notes


def _check_plan(plan: Plan, checkpoint: Checkpoint, target: Target) -> None:
    shapes, other = (
        {t.name: t.shape for t in checkpoint.tensors},
        f"the plan is for another model ({plan.source or '?'})",
    )
    for name, scheme in plan.schemes.items():
        if name not in shapes and scheme is not None:
            raise ValueError(f"{other}: {checkpoint.label} has no {name}")
        if name in shapes and tuple(plan.shapes.get(name, shapes[name])) != shapes[name]:
            raise ValueError(f"{other}: it has {name} of shape {plan.shapes[name]}, not {shapes[name]}")
    if unlisted := [t.name for t in projections(checkpoint, target, [], []) if t.name not in plan.schemes]:
        raise ValueError(
            f'{other}: it lacks {first_few(unlisted, 1)}. To keep a tensor as it is, give it "scheme": null'
        )

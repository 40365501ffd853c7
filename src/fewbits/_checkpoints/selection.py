"""Which tensors to look at, and why the others are left out."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from fewbits._architectures import Architecture, Role
from fewbits._arrays import FLOATS
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.non_weights import is_weight
from fewbits._words import first_few, natural_order

Globs = str | Iterable[str] | None
#: Other names that a glob may match a tensor by: those of its module.
Aliases = Mapping[str, Sequence[str]]

#: The `name` and `reason` of a tensor that is left out.
Skipped = dict[str, str]

# Stored reports have these reasons, so they cannot change.
NOT_INCLUDED = "not included"
EXCLUDED = "excluded"
FEW_DIMENSIONS = "under 2 dimensions"


def as_globs(globs: Globs, what: str) -> list[str]:
    if globs is None:
        return []
    listed = [globs] if isinstance(globs, str) else list(globs)
    if not all(isinstance(glob, str) for glob in listed):
        raise TypeError(f"{what} must be a glob such as '*.mlp.*', or a list of them")
    return listed


def select(
    checkpoint: Checkpoint, include: list[str], exclude: list[str], aliases: Aliases
) -> tuple[list[Tensor], list[Skipped]]:
    """Return the tensors to quantize, layer 2 before layer 10, and the others with their reasons."""
    chosen = []
    skipped = []
    for tensor in in_natural_order(checkpoint.tensors):
        by_glob = reason_to_leave_tensor_out(tensor.name, include, exclude, aliases.get(tensor.name, ()))
        if reason := by_glob or _reason_to_skip(tensor, include, checkpoint.architecture):
            skipped.append({"name": tensor.name, "reason": reason} | tensor.operator_and_layer)
        else:
            chosen.append(tensor)
    if not chosen:
        raise ValueError(_why_nothing(checkpoint.label, skipped, include, exclude))
    return chosen, skipped


def idle_globs(checkpoint: Checkpoint, globs: list[str], aliases: Aliases) -> list[str]:
    if not globs:
        return []
    names = [other for name in checkpoint for other in (name, *modules_above(name), *aliases.get(name, ()))]
    return [glob for glob in globs if not matches(names, [glob])]


def modules_above(name: str) -> list[str]:
    """`a.b.weight` lies in the modules `a` and `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def reason_to_leave_tensor_out(
    name: str, include: list[str], exclude: list[str], aliases: Sequence[str] = ()
) -> str | None:
    """A glob that matches a module matches every tensor in it."""
    return reason_to_leave_out(name, include, exclude, [*modules_above(name), *aliases])


def reason_to_leave_out(name: str, include: list[str], exclude: list[str], aliases: Sequence[str] = ()) -> str | None:
    if include and not matches([name, *aliases], include):
        return NOT_INCLUDED
    if exclude and matches([name, *aliases], exclude):
        return EXCLUDED
    return None


def holds_numbers(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(("float", "bfloat", "int", "uint", "bool")) and tensor.dtype != "float128"


def matches(names: list[str], globs: list[str]) -> bool:
    # A name with brackets in it would not match itself as a glob.
    if any(name in globs for name in names):
        return True
    patterns = [glob for glob in globs if "*" in glob or "?" in glob or "[" in glob]
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _reason_to_skip(tensor: Tensor, include: list[str], architecture: Architecture) -> str | None:
    if tensor.dtype.startswith("packed") or tensor.dtype == "float8_e8m0fnu":
        return "already packed codes or scales"
    if tensor.dtype not in FLOATS and not tensor.dtype.startswith(("float8_", "float6_", "float4_")):
        return "wider than float64" if tensor.dtype.startswith("float") else "not floating point"
    if not math.prod(tensor.shape):
        return "empty"
    if tensor.name in include:  # Its exact name overrides the rest.
        return None
    if len(tensor.shape) == 2 and tensor.name.endswith("bias") and architecture.role(tensor.name) is Role.EXPERT:
        return "a stack of biases"
    if len(tensor.shape) < 2:
        return FEW_DIMENSIONS
    if not is_weight(tensor):
        return "a buffer, such as a stored mask"
    return None


def _why_nothing(label: str, skipped: list[Skipped], include: list[str], exclude: list[str]) -> str:
    reasons = Counter(entry["reason"] for entry in skipped)
    if not reasons:
        return f"{label} holds no tensors"
    if set(reasons) == {NOT_INCLUDED}:
        names = first_few([entry["name"] for entry in skipped], 2)
        return (
            f"no tensor in {label} matches {' or '.join(map(repr, include))}. A glob must match a whole name: {names}"
        )
    counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
    hint = f" by {' or '.join(map(repr, exclude))}" if set(reasons) == {EXCLUDED} else ""
    if FEW_DIMENSIONS in reasons:
        hint = ". To take a vector, include it by its exact name"
    return f"no tensor in {label} is left to analyze: {counts}{hint}"


def in_natural_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: natural_order(_place_of(tensor)))


def _place_of(tensor: Tensor) -> str:
    return tensor.name if tensor.use is None else f"{tensor.use.layer}.{tensor.name}"

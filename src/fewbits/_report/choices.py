"""A report's rows as the groups and options of a knapsack."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from fewbits._architectures import Architecture, Role, architecture_of
from fewbits._formats import Scheme
from fewbits._planning.inputs import with_typical_kl
from fewbits._targets.target import Target

Row = dict[str, Any]


class Choice(NamedTuple):
    """One scheme for all the tensors of a group."""

    rows: list[Row]
    bytes: float
    #: Predicted KL, or else the sum of the tensors' ratios of noise to signal.
    loss: float


def architecture_in(rows: Iterable[Row], model_type: str | None) -> Architecture:
    """That of the model whose report has these rows."""
    return architecture_of(model_type, {row["name"]: row["shape"] for row in rows})


def choices_in(
    rows: Iterable[Row], architecture: Architecture, target: Target | None, named: Collection[str] = ()
) -> list[list[Choice]]:
    """`named` tensors are quantized even if their kind is usually kept. Others that no scheme suits are left out."""
    rows = [row for row in rows if row["kind"] == "tensor" and row.get("scheme") and row.get("bits") is not None]
    rows = with_typical_kl(rows, architecture)
    has_kl = any(row.get("kl") is not None for row in rows)
    roles = {row["name"]: architecture.role(row["name"]) for row in rows}
    has_projections = any(role.is_projection for role in roles.values())
    groups: dict[str, dict[str, list[Row]]] = {}
    objections: dict[str, str] = {}
    for row in rows:
        name, lacks_kl = row["name"], has_kl and row.get("kl") is None
        is_usual = roles[name].is_projection or (roles[name] is Role.VISION and not has_projections)
        if name not in named and (not is_usual or lacks_kl):
            continue
        if row["nonfinite"]:
            raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantized")
        if lacks_kl:
            raise ValueError(f"the report predicts no KL for {name}; give it a scheme by editing the plan")
        if target and (objection := objection_to_row(row, target)):
            objections.setdefault(name, objection)
        else:
            group = architecture.fused_group(target.format_group(name) if target else name)
            groups.setdefault(group, {}).setdefault(row["scheme"], []).append(row)
    suited = {row["name"] for by_scheme in groups.values() for rows in by_scheme.values() for row in rows}
    for name, objection in objections.items():
        if name not in suited and (name in named or not groups):
            raise ValueError(f"no scheme in the report suits {name}: {objection}")
    return [_choices(by_scheme, target, has_kl) for by_scheme in groups.values()]


def objection_to_row(row: Row, target: Target) -> str | None:
    name, shape = row["name"], row["shape"]
    input_axis = len(shape) - 1 - target.architecture.is_transposed(name)
    if objection := target.why_unsupported(name, shape, Scheme(row["scheme"])):
        return objection
    if row.get("axis", input_axis) not in (input_axis, len(shape) - 1):
        return f"{target.name} holds blocks along a linear layer's rows, and the report's run along axis {row['axis']}"
    return None


def _choices(by_scheme: dict[str, list[Row]], target: Target | None, has_kl: bool) -> list[Choice]:
    names = {row["name"] for rows in by_scheme.values() for row in rows}
    choices = [
        Choice(
            rows,
            sum(row.get("bytes") or row["bits"] * row["count"] / 8 for row in rows),
            sum(row["kl"] if has_kl else noise_of(row) for row in rows),
        )
        for rows in by_scheme.values()
        if len(rows) == len(names)
    ]
    if not choices:
        raise ValueError(f"no scheme in the report suits {min(names)} and all that must share its format")
    safe = [
        each for each in choices if not (target and target.loads_wrongly(min(names), Scheme(each.rows[0]["scheme"])))
    ]
    return safe or choices


def noise_of(row: Row) -> float:
    """Squared error over signal, weighted by an imatrix if the report had one."""
    return 0.0 if row["exact"] else float(10 ** (-max(row.get("weighted_sqnr") or row["sqnr"] or 0, -300) / 10))

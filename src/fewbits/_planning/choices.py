"""A report's rows as the groups and options of a knapsack."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from fewbits._architectures.architecture import fused_group, is_expert, reason_to_keep
from fewbits._checkpoints.targets import Target
from fewbits._formats import Scheme

Row = dict[str, Any]


class Choice(NamedTuple):
    """One scheme for all the tensors of a group."""

    rows: list[Row]
    bytes: float
    #: Predicted KL, or else the sum of the tensors' ratios of noise to signal.
    loss: float


def choices_in(rows: Iterable[Row], target: Target | None, named: Collection[str] = ()) -> list[list[Choice]]:
    """`named` tensors are quantized even if their kind is usually kept."""
    rows = [row for row in rows if row["kind"] == "tensor" and row.get("scheme") and row.get("bits") is not None]
    has_kl = any(row.get("kl") is not None for row in rows)
    groups: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        name, lacks_kl = row["name"], has_kl and row.get("kl") is None
        if name not in named and (
            reason_to_keep(name) or lacks_kl or (target and not target.takes(name, row["shape"]))
        ):
            continue
        if row["nonfinite"]:
            raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantized")
        if lacks_kl:
            raise ValueError(f"the report predicts no KL for {name}; give it a scheme by editing the plan")
        # transformers decodes all of a model's experts in one way.
        group = "(experts)" if target and target.fuses and is_expert(name) else fused_group(name)
        groups.setdefault(group, {}).setdefault(row["scheme"], []).append(row)
    return [_choices(by_scheme, target, has_kl) for by_scheme in groups.values()]


def _choices(by_scheme: dict[str, list[Row]], target: Target | None, has_kl: bool) -> list[Choice]:
    names = {row["name"] for rows in by_scheme.values() for row in rows}
    choices, objections = [], list[str]()
    for scheme, rows in by_scheme.items():
        found = (
            [target.objection(Scheme(scheme), r["name"], r["shape"], r.get("axis", 1)) for r in rows] if target else []
        )
        objections += filter(None, found)
        if len(rows) == len(names) and not any(found):
            size = sum(row.get("bytes") or row["bits"] * row["count"] / 8 for row in rows)
            choices.append(Choice(rows, size, sum(row["kl"] if has_kl else _noise(row) for row in rows)))
    if not choices:
        cause = objections[0] if objections else "its fused projections have none in common"
        raise ValueError(f"no scheme in the report suits {min(names)}: {cause}")
    if target and is_expert(min(names)):
        return [
            choice for choice in choices if not target.misreads_experts(Scheme(choice.rows[0]["scheme"]))
        ] or choices
    return choices


def _noise(row: Row) -> float:
    return 0.0 if row["exact"] else float(10 ** (-max(row["sqnr"] or 0, -300) / 10))

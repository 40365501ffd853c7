"""From a report, and a budget of bits or of KL, to a scheme for each tensor."""

import math
import numbers

from fewbits._architectures import Architecture
from fewbits._arrays import item_bytes
from fewbits._checkpoints.selection import FEW_DIMENSIONS, reason_to_leave_tensor_out
from fewbits._planning import Plan, knapsack
from fewbits._planning.choices import Choice, choices_in
from fewbits._planning.inputs import PlannedInputs, planned_inputs
from fewbits._report import Report
from fewbits._targets.target import Target

#: So that a budget of exactly a scheme's bits is not lost to rounding.
_TOLERANCE = 1 + 1e-12


def plan_for(
    report: Report,
    architecture: Architecture,
    target: Target | None,
    include: list[str],
    exclude: list[str],
    *,
    bits: float | None = None,
    max_kl: float | None = None,
) -> Plan:
    """The arguments are `fewbits.plan`'s, and are already checked."""
    groups, inputs = _groups(report, architecture, target, include, exclude)
    count = sum(row["count"] for group in groups for row in group[0].rows)
    has_kl = groups[0][0].rows[0].get("kl") is not None
    if bits is not None:
        sizes = (sum(pick(choice.bytes for choice in group) for group in groups) * 8 / count for pick in (min, max))
        check_reachable(bits, *sizes)
        picks = knapsack.choose([[(c.bytes, c.loss) for c in group] for group in groups], bits * count / 8 * _TOLERANCE)
    elif max_kl is not None:
        picks = _within_kl(groups, max_kl, has_kl, inputs.kl)
    chosen = [group[pick] for group, pick in zip(groups, picks, strict=True)]

    tensors = {row["name"]: row for row in report.rows if row["kind"] == "tensor"}
    picked = {row["name"]: row["scheme"] for choice in chosen for row in choice.rows}
    others = [entry["name"] for entry in report.skipped if entry["reason"] != FEW_DIMENSIONS]
    stored = {name: row["count"] * item_bytes(str(row.get("dtype"))) for name, row in tensors.items()}
    size = sum(choice.bytes for choice in chosen)
    return Plan(
        schemes={name: picked.get(name) for name in (*tensors, *others)},
        activations={name: scheme for name, scheme in inputs.activations.items() if name in picked},
        shapes={name: tuple(row["shape"]) for name, row in tensors.items()},
        source=report.source,
        target=target.name if target else None,
        bits=8 * size / count,
        kl=sum(choice.loss for choice in chosen) + inputs.kl if has_kl else None,
        nbytes=max(
            0, round((report.source_bytes or sum(stored.values())) - sum(map(stored.__getitem__, picked)) + size)
        ),
    )


def check_budget(name: str, budget: object) -> None:
    if not isinstance(budget, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(budget).__name__}")
    if not math.isfinite(budget):
        raise ValueError(f"{name} must be finite, not {budget}")


def check_reachable(bits: float, fewest: float, most: float) -> None:
    if bits * _TOLERANCE < fewest:
        raise ValueError(
            f"{bits:g} bits a value is impossible: these schemes give from {math.ceil(fewest * 1e4 - 1e-6) / 1e4:g} "
            f"to {most:.4g}, scales counted"
        )


def _groups(
    report: Report, architecture: Architecture, target: Target | None, include: list[str], exclude: list[str]
) -> tuple[list[list[Choice]], PlannedInputs]:
    if report.actual is not None:
        raise ValueError("this report is a diff; a plan needs one from analyze")
    rows = (row for row in report.rows if not reason_to_leave_tensor_out(row["name"], include, exclude))
    inputs = planned_inputs(rows, report.activations, architecture, target)
    if groups := choices_in(inputs.rows, architecture, target, include):
        return groups, inputs
    raise ValueError(f"the report of {report.source} has no projection left to quantize")


def _within_kl(groups: list[list[Choice]], max_kl: float, has_kl: bool, of_inputs: float) -> list[int]:
    if not has_kl:
        raise ValueError("this report predicts no KL; make one with: fewbits analyze MODEL --text FILE")
    least = of_inputs + sum(min(choice.loss for choice in group) for group in groups)
    if max_kl * _TOLERANCE < least:
        most = of_inputs + sum(min((choice.bytes, choice.loss) for choice in group)[1] for group in groups)
        lowest = least * 1.0005
        raise ValueError(
            f"a KL of {max_kl:g} is impossible: these schemes give from {lowest:.4g} to {max(most, lowest):.4g}"
        )
    return knapsack.choose([[(c.loss, c.bytes) for c in group] for group in groups], max_kl * _TOLERANCE - of_inputs)

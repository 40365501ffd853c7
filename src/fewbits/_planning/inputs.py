"""Which projections' inputs a plan has the runtime round, from a report that measured them."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from fewbits._architectures import Architecture, Role
from fewbits._formats import ActivationScheme, activations_named, as_scheme
from fewbits._formats.activations import pairs_in_words
from fewbits._targets.target import Target

Row = dict[str, Any]

#: An input stays unrounded if its KL for each weight is this many times the model's mean.
_OUTSIZED = 3
#: That costs speed, so it is done for no more than this share of the weights.
_MOST_LEFT = 0.1


class PlannedInputs(NamedTuple):
    #: The report's rows, without those of schemes that cannot take the inputs.
    rows: list[Row]
    #: As `Plan.activations`, and the KL that they are predicted to add.
    activations: Mapping[str, str | None] = {}
    kl: float = 0.0


def planned_inputs(rows: list[Row], spelling: str | None, target: Target) -> PlannedInputs:
    """`spelling` names the scheme in which the report measured the inputs, if it did."""
    if spelling is None or not target.holds_activations:
        return PlannedInputs(rows)
    inputs = activations_named(spelling)
    rows = with_typical_kl(rows, target.architecture)
    paired = {(row["name"], row["scheme"]) for row in rows if _takes(row, inputs, target)}
    takers = {name for name, _ in paired}

    measured: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row.get("activation_kl") is not None:
            measured.setdefault(target.format_group(row["name"]), {})[row["name"]] = row
    groups = [list(group.values()) for group in measured.values() if takers.issuperset(group)]
    if not groups:
        raise ValueError(f"no scheme in the report can take its activations in {inputs.name}; {pairs_in_words()}")

    unrounded = _left_unrounded(groups, target.architecture)
    members = [row for group in groups for row in group]
    activations = {row["name"]: None if row["name"] in unrounded else inputs.name for row in members}
    return PlannedInputs(
        rows=[row for row in rows if not activations.get(row["name"]) or (row["name"], row["scheme"]) in paired],
        activations=activations,
        kl=_total([row for row in members if row["name"] not in unrounded], "activation_kl"),
    )


def with_typical_kl(rows: list[Row], architecture: Architecture) -> list[Row]:
    """Give the projections that no text reached, such as a draft layer's, the median KL of the others."""
    projections = {name for name in {row["name"] for row in rows} if architecture.role(name).is_projection}
    reached: dict[str, list[Row]] = {}
    for row in rows:
        if row.get("kl") is not None and row["name"] in projections:
            reached.setdefault(row["scheme"], []).append(row)
    typical: dict[str, Row] = {}
    for scheme, others in reached.items():
        for key in ("kl", "activation_kl"):
            if known := [row[key] for row in others if row.get(key) is not None]:
                typical.setdefault(scheme, {})[key] = statistics.median(known)
    return [
        row | typical.get(row["scheme"], {}) if row.get("kl") is None and row["name"] in projections else row
        for row in rows
    ]


def _takes(row: Row, inputs: ActivationScheme, target: Target) -> bool:
    name = row["name"]
    scheme = as_scheme(row["scheme"])
    if target.why_unsupported(name, row["shape"], scheme) or target.loads_wrongly(name, scheme, inputs):
        return False
    return inputs.goes_with(scheme)


def _left_unrounded(groups: list[list[Row]], architecture: Architecture) -> set[str]:
    """Pick the inputs that suffer most. Never experts': vLLM has no kernels for most of their formats then."""

    def kl_per_value(rows: list[Row]) -> float:
        return _total(rows, "activation_kl") / _total(rows, "count")

    every_row = [row for group in groups for row in group]
    threshold = _OUTSIZED * kl_per_value(every_row)
    room = _MOST_LEFT * _total(every_row, "count")
    unrounded: set[str] = set()
    for group in sorted(groups, key=kl_per_value, reverse=True):
        values = _total(group, "count")
        is_expert = architecture.role(group[0]["name"]) is Role.EXPERT
        if kl_per_value(group) > threshold and values <= room and not is_expert:
            unrounded.update(row["name"] for row in group)
            room -= values
    return unrounded


def _total(rows: list[Row], key: str) -> float:
    return float(sum(row[key] for row in rows))

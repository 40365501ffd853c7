"""Which projections' inputs a plan has the runtime round, from a report that measured them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fewbits._architectures import Architecture, Role
from fewbits._formats import ActivationScheme, Scheme, activations_named
from fewbits._formats.activations import pairs_in_words
from fewbits._planning.choices import Row, with_typical_kl
from fewbits._targets.target import Target

#: An input stays unrounded if its KL for each weight is this many times the model's mean. That costs speed, so it is
#: done for no more than this share of the weights.
_OUTSIZED, _MOST_LEFT = 3, 0.1


class PlannedInputs(NamedTuple):
    #: The report's rows, without those of schemes that cannot take the inputs.
    rows: list[Row]
    #: As `Plan.activations`, and what they are predicted to add.
    activations: Mapping[str, str | None] = {}
    kl: float = 0.0


def planned_inputs(
    rows: Iterable[Row], spelling: str | None, architecture: Architecture, target: Target | None
) -> PlannedInputs:
    if spelling is None or (target is not None and not target.holds_rounding):
        return PlannedInputs([*rows])
    scheme = activations_named(spelling)
    rows = with_typical_kl([*rows], architecture)
    groups: dict[str, dict[str, Row]] = {}
    for row in (row for row in rows if row.get("activation_kl") is not None):
        key = target.format_group(row["name"]) if target else architecture.fused_group(row["name"])
        groups.setdefault(key, {})[row["name"]] = row
    paired = {(row["name"], row["scheme"]) for row in rows if row.get("scheme") and _takes(row, scheme, target)}
    takers = {name for name, _ in paired}
    if not (rounded := [[*group.values()] for group in groups.values() if takers.issuperset(group)]):
        raise ValueError(f"no scheme in the report can take its activations in {scheme.name}; {pairs_in_words()}")

    left, members = _left_unrounded(rounded, architecture), [row for group in rounded for row in group]
    activations = {row["name"]: None if row["name"] in left else scheme.name for row in members}
    return PlannedInputs(
        [row for row in rows if not activations.get(row["name"]) or (row["name"], row["scheme"]) in paired],
        activations,
        _total((row for row in members if row["name"] not in left), "activation_kl"),
    )


def _takes(row: Row, inputs: ActivationScheme, target: Target | None) -> bool:
    name, scheme = row["name"], Scheme(row["scheme"])
    is_refused = target and (
        target.why_unsupported(name, row["shape"], scheme) or target.loads_wrongly(name, scheme, inputs)
    )
    return inputs.goes_with(scheme) and not is_refused


def _left_unrounded(groups: list[list[Row]], architecture: Architecture) -> set[str]:
    """Never experts: vLLM has no kernels for most of their formats with inputs left as they are."""

    def density(rows: list[Row]) -> float:
        return _total(rows, "activation_kl") / _total(rows, "count")

    every, left = [row for group in groups for row in group], set[str]()
    room, least = _MOST_LEFT * _total(every, "count"), _OUTSIZED * density(every)
    for group in sorted(groups, key=density, reverse=True):
        size = _total(group, "count")
        if density(group) > least and size <= room and architecture.role(group[0]["name"]) is not Role.EXPERT:
            left, room = left | {row["name"] for row in group}, room - size
    return left


def _total(rows: Iterable[Row], key: str) -> float:
    return float(sum(row[key] for row in rows))

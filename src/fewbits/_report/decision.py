"""What to ship: for each target, what `fewbits quantize -f` would make of each scheme in a report, and the best one.

It goes by the report alone, so that a saved one gives the same answer.
"""

from __future__ import annotations

import math
import os
import re
import shlex
from collections import Counter
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from fewbits._architectures import GGUF_FILE, Architecture, Role
from fewbits._arrays import item_bytes
from fewbits._formats import FloatType, Scheme
from fewbits._report.choices import architecture_in, objection_to_row
from fewbits._report.rows import DECIBELS_PER_BIT, Row
from fewbits._targets.misfits import Weights, why_block_misfits
from fewbits._targets.registry import TARGETS
from fewbits._targets.target import Target
from fewbits._words import counted, printable

if TYPE_CHECKING:
    from fewbits._report.report import Report


class Option(NamedTuple):
    scheme: str
    #: Of all the tensors, without the tokenizer. The errors are those of the quantized ones.
    nbytes: float
    sqnr: float
    kl: float | None
    remarks: list[str]
    #: In dB, less 6 for each bit a value. None if it must not be recommended.
    merit: float | None


class Decision(NamedTuple):
    target: type[Target]
    #: The smallest first.
    options: list[Option]
    best: Option | None
    command: str | None
    #: Why this model cannot go to this target at all.
    refusal: str | None = None


class _Alike(NamedTuple):
    """Tensors that differ only in their layer's or expert's number, and so are treated alike."""

    #: The rows of one of them, and the sums over all of them, by scheme.
    rows: dict[str, Row]
    noise: Counter[str]
    kl: Counter[str]
    #: By name: the sum of squares.
    signals: dict[str, float]

    @property
    def row(self) -> Row:
        return next(iter(self.rows.values()))


def decisions(report: Report) -> list[Decision]:
    """There are none for a diff, or for a report without projections."""
    rows = [row for row in report.rows if row["kind"] == "tensor" and row.get("scheme") and row.get("bits")]
    schemes = {name: scheme for name in dict.fromkeys(row["scheme"] for row in rows) if (scheme := _parsed(name))}
    if report.actual is not None or not schemes:
        return []
    is_gguf = report.source.partition("@")[0].lower().endswith(".gguf") or any(
        r["name"] == "token_embd.weight" for r in rows
    )
    architecture, groups = GGUF_FILE if is_gguf else architecture_in(rows, report.model_type), _grouped(rows)
    if not any(_is_weight(group.row, architecture) for group in groups):
        return []
    return [_decide(report, kind(architecture), schemes, groups) for kind in TARGETS.values()]


def exportable(report: Report, made: list[Decision]) -> set[str]:
    """The report's schemes that some target holds: for this model if there are decisions, else for any."""
    if made:
        return {option.scheme for decision in made for option in decision.options}
    schemes = {total["scheme"]: _parsed(total["scheme"]) for total in report.totals if total["scheme"]}
    return {
        n for n, each in schemes.items() if each and not all(t.why_scheme_unsupported(each) for t in TARGETS.values())
    }


def _parsed(name: str) -> Scheme | None:
    try:
        return Scheme(name)
    except ValueError:  # The report was edited, or made by a later release.
        return None


def _grouped(rows: list[Row]) -> list[_Alike]:
    groups, by_name = dict[object, _Alike](), dict[str, _Alike]()
    for row in rows:
        if (group := by_name.get(name := row["name"])) is None:
            key = re.sub(r"\.\d+\.", "..", name), *row["shape"], str(row.get("dtype"))
            group = by_name[name] = groups.setdefault(key, _Alike({}, Counter(), Counter(), {}))
        scheme, noise = row["scheme"], (row.get("mse") or 0) * row["count"]
        group.rows.setdefault(scheme, row)
        group.noise[scheme] += noise
        group.kl[scheme] += row.get("kl") or 0
        group.signals[name] = group.signals.get(name) or noise * 10 ** (min(row["sqnr"] or 0, 1000) / 10)
    return [*groups.values()]


def _is_weight(row: Row, architecture: Architecture, *, with_ends: bool = False) -> bool:
    role, dimensions = architecture.role(row["name"]), len(row["shape"])
    is_matrix = dimensions in (2, 2 + (architecture is GGUF_FILE)) and row["name"].endswith(".weight")
    is_wanted = role.is_projection or (with_ends and role in (Role.EMBEDDING, Role.HEAD))
    return is_wanted and (is_matrix or (dimensions == 3 and role is Role.EXPERT))


def _decide(report: Report, target: Target, schemes: dict[str, Scheme], groups: list[_Alike]) -> Decision:
    if refusal := _refusal(report, target):
        return Decision(type(target), [], None, None, refusal)
    found = (_option(report, target, name, scheme, groups) for name, scheme in schemes.items())
    options = sorted(filter(None, found), key=lambda option: option.nbytes)
    best = max((each for each in options if each.merit is not None), key=lambda each: each.merit or 0, default=None)
    return Decision(type(target), options, best, best and _command(report, target, schemes[best.scheme]))


def _refusal(report: Report, target: Target) -> str | None:
    if any(row["nonfinite"] for row in report.rows if row["kind"] == "tensor"):
        return "The weights hold NaN or infinity, so nothing can be exported."
    is_gguf = target.architecture is GGUF_FILE
    if target.is_folder:
        return "This is a GGUF. Start from the original checkpoint." if is_gguf else None
    if is_gguf or (
        target.architecture.gguf and report.model_type and not any(".mamba." in r["name"] for r in report.rows)
    ):
        return None
    return "fewbits does not convert this model to GGUF. Convert it with llama.cpp, and analyze that file."


def _option(report: Report, target: Target, name: str, scheme: Scheme, groups: list[_Alike]) -> Option | None:
    """As `assign` decides for an export. None if the export would be refused."""
    if target.why_scheme_unsupported(scheme):
        return None
    architecture = target.architecture
    weights = [
        g for g in groups if name in g.rows and _is_weight(g.row, architecture, with_ends=scheme.format._is_ggml)
    ]
    alike = [Weights(group.row["name"], group.row["shape"], len(group.signals)) for group in weights]
    if why_block_misfits(alike, scheme, target):
        return None
    adapted = [target.fallback_for(group.row["name"], group.row["shape"], scheme) or scheme for group in weights]
    spoiled = {
        target.fused_group(group.row["name"]): objection
        for group, own in zip(weights, adapted, strict=True)
        if isinstance(own, Scheme) and (objection := objection_to_row(group.row | {"scheme": str(own)}, target))
    }
    nbytes = max(report.source_bytes or 0, sum(map(_stored_bytes, groups)))
    nbytes -= sum(
        _stored_bytes(g) for g in groups if not target.is_folder and architecture.role(g.row["name"]) is Role.VISION
    )
    signal = noise = kl = 0.0
    kept, others, is_misread = Counter[str](), Counter[str](), False
    for group, own in zip(weights, adapted, strict=True):
        row, count = group.rows[name], len(group.signals)
        if objection := spoiled.get(target.fused_group(row["name"])):
            kept[objection] += count
            continue
        bits = own.bits if isinstance(own, FloatType) else row["bits"] if own == scheme else own.format.bits
        nbytes += count * row["count"] * bits / 8 - _stored_bytes(group)
        if isinstance(own, FloatType):
            continue
        # A type that the report lacks is judged from the one that it has.
        measured = name if own.format == scheme.format or str(own) not in group.rows else str(own)
        factor = 4 ** (scheme.format.bits - own.format.bits) if measured == name else 1
        others[own.format.name] += count * (measured == name and own.format != scheme.format)
        signal += sum(group.signals.values())
        noise, kl = noise + factor * group.noise[measured], kl + factor * group.kl[measured]
        is_misread |= target.loads_wrongly(row["name"], own)
    if kept.total() == sum(len(group.signals) for group in weights):
        return None
    remarks = [f"Keeps {counted(count, 'tensor')} as stored: {objection}." for objection, count in kept.items()]
    if +others:
        remarks.append(f"The error is estimated for {counted(others.total(), 'tensor')} in {' or '.join(+others)}.")
    remarks += ["Not every runtime loads this."] * is_misread
    values = sum(len(g.signals) * g.row["count"] for g in groups if _is_weight(g.row, architecture)) or 1
    merit = _decibels(1, kl or noise) - DECIBELS_PER_BIT * 8 * nbytes / values
    return Option(name, nbytes, _decibels(signal, noise), kl or None, remarks, None if is_misread else merit)


def _stored_bytes(group: _Alike) -> float:
    return len(group.signals) * float(group.row["count"]) * item_bytes(str(group.row.get("dtype")))


def _decibels(signal: float, noise: float) -> float:
    return math.inf if noise <= 0 else 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def _command(report: Report, target: Target, scheme: Scheme) -> str:
    source = report.source
    if not (report.model_type or report.revision or PurePath(source).suffix or os.path.exists(source)):
        source = "MODEL"  # It was in memory.
    stem = (
        re.sub(r"[^\w.-]+", "_", PurePath(source.partition("@")[0]).name.removesuffix(".gguf")).strip("-.") or "model"
    )
    words = ["fewbits", "quantize", f"./{source}" if source.startswith("-") else source, "-f", str(scheme)]
    words += [f"--{option}={glob}" for option in ("include", "exclude") for glob in getattr(report, option)]
    words += ["--seed", str(report.seed)] if scheme._is_random and report.seed else []
    return printable(shlex.join([*words, "-o", f"{stem}-{scheme.format.name}{'' if target.is_folder else '.gguf'}"]))

"""The sentences of a report on two graph models: how good the output is, and which layer is to blame."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fewbits._report.rows import EFFECT, Row, blame, decibels, effect_in_words, label, operator_and_layer, quality, rank
from fewbits._words import counted

if TYPE_CHECKING:
    from fewbits._report.report import Report

_CAUSES = {
    "weights": "The cause is its weights.",
    "range": "The cause is its range: the steps are too coarse for the values that matter.",
    "clipping": "The cause is clipping: values lie beyond its range.",
    "input range": "The cause is its input's range, to which it fits a grid as it runs.",
    "arithmetic": "The cause is the quantized operator's own arithmetic.",
}


def has_effects(report: Report) -> bool:
    return any(EFFECT in row for row in report.rows)


def culprits(report: Report) -> list[Row]:
    """List the rows whose own error moves the output, the worst first."""
    return sorted((row for row in report.rows if EFFECT in row and blame(row)), key=rank)


def output_error(report: Report) -> str | None:
    outputs = [row for row in report.rows if row.get("is_output")]
    if all(row["exact"] for row in outputs):
        return None
    worst = min(outputs, key=quality)
    which = "output" if len(outputs) == 1 else "worst output"
    samples = counted(worst.get("samples", 1), "sample")
    return f"The {which}, {label(worst)}, has an SQNR of {decibels(worst)} dB over {samples}."


def most_to_blame(report: Report) -> str | None:
    worst = next(iter(culprits(report)), None)
    if worst is None:
        return None
    effect = "makes the output NaN or inf" if worst[EFFECT] is None else f"moves the output by {effect_in_words(worst)}"
    cause = _CAUSES.get(worst.get("cause") or "", "")
    where = operator_and_layer(worst) if worst.get("layer") else label(worst)
    return f"Most to blame: {where}, which alone {effect}. {cause}".rstrip()

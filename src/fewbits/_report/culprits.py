"""The sentences of a report on two graph models: how good the output is, and which layer is to blame."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fewbits._report.gaps import EXCLUDED, NOT_INCLUDED, skipped_for
from fewbits._report.rows import EFFECT, Row, blame, decibels, effect_in_words, label, operator_and_layer, quality, rank
from fewbits._words import counted, printable

if TYPE_CHECKING:
    from fewbits._report.report import Report

_CAUSES = {
    "weights": "The cause is its weights.",
    "range": "The cause is its range: the steps are too coarse for the values that matter.",
    "clipping": "The cause is clipping: values lie beyond its range.",
    "input range": "The cause is its input's range, to which it fits a grid as it runs.",
    "lost Relu": "The cause is a lost Relu: the quantizer left it to a range that goes below zero.",
    "arithmetic": "The cause is the quantized operator's own arithmetic.",
}


def has_effects(report: Report) -> bool:
    return any(EFFECT in row for row in report.rows)


def culprits(report: Report) -> list[Row]:
    """List the rows whose own error moves the output, the worst first."""
    return sorted((row for row in report.rows if EFFECT in row and blame(row)), key=rank)


def output_error(report: Report) -> str | None:
    outputs = [row for row in report.rows if row.get("output_name")]
    if all(row["exact"] for row in outputs):
        return None
    worst = min(outputs, key=quality)
    which = "output" if len(outputs) == 1 else "worst output"
    samples = counted(worst.get("samples", 1), "sample")
    error = f"has an SQNR of {decibels(worst)} dB"
    if worst.get("is_labels") and worst.get("mse") is not None:
        error = f"differs in {worst['mse']:.2%} of its values"
    return f"The {which}, {printable(worst['output_name'])}, {error} over {samples}."


def most_to_blame(report: Report) -> str | None:
    worst = next(iter(culprits(report)), None)
    if worst is None:
        return None
    effect = "makes the output NaN or inf" if worst[EFFECT] is None else f"moves the output by {effect_in_words(worst)}"
    cause = _CAUSES.get(worst.get("cause") or "", "")
    where = operator_and_layer(worst) if worst.get("layer") else label(worst)
    lead = "Of the selected layers, most" if skipped_for(report, EXCLUDED, NOT_INCLUDED) else "Most"
    return f"{lead} to blame: {where}, which alone {effect}. {cause}".rstrip()

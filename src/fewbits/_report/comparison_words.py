"""A comparison's table and remarks as text, shared by its renderers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from fewbits._report import findings
from fewbits._report.headline import alarms, headline
from fewbits._report.rows import Row, decibels, nats
from fewbits._words import counted, printable, size_in_words

if TYPE_CHECKING:
    from fewbits._report.comparison import Comparison

#: By the table's headings.
MEANINGS = {
    "size": "Of the files that hold the tensors.",
    "bits": "Stored bits for each value, with scales and padding.",
    "mean KL": "Measured divergence from the reference's predictions, in nats per token. Lower is better.",
    "99% KL": "One token in a hundred has a higher KL than this.",
    "max KL": "The KL of the worst token.",
    "same top": "How often both models find the same token the most likely.",
    "mean cosine": "Between the two models' embeddings of the same text. 1 is perfect.",
    "worst cosine": "The lowest of those cosines.",
    "SQNR dB": "Signal to quantization noise ratio, over all values. Higher is better: 6 dB halves the error.",
}


class Remark(NamedTuple):
    text: str
    #: Whether it means that a gate fails.
    is_alarm: bool


def title(comparison: Comparison) -> str:
    return printable(f"{counted(len(comparison.reports), 'file')} against {comparison.source}")


def short_names(comparison: Comparison) -> list[str]:
    """Leave out the folder that all the files share."""
    names = [str(report.actual).rstrip("/") for report in comparison.reports]
    folder = names[0]
    while folder and not all(name.startswith(f"{folder}/") for name in names):
        folder = folder.rpartition("/")[0]
    return [printable(name.removeprefix(f"{folder}/") if folder else name) for name in names]


def columns(comparison: Comparison) -> dict[str, list[str]]:
    """Return the cells under each heading, but for the files' names."""
    records = comparison.records()
    found = {
        "size": ["" if record["bytes"] is None else size_in_words(record["bytes"]) for record in records],
        "bits": ["" if record["bits"] is None else f"{record['bits']:.2f}" for record in records],
    }
    if "kl" in records[0]:
        for heading, key in (("mean KL", "kl"), ("99% KL", "kl_p99"), ("max KL", "kl_max")):
            found[heading] = [_kl(record, key) for record in records]
        found["same top"] = [_figure(record, "same_top", ".1%") for record in records]
    elif "cosine" in records[0]:
        for heading, key in (("mean cosine", "cosine"), ("worst cosine", "worst_cosine")):
            found[heading] = [_figure(record, key, ".6f") for record in records]
    else:
        found["SQNR dB"] = [decibels(record) for record in records]
    return found


def remarks(comparison: Comparison) -> list[Remark]:
    """What holds for every file is said once, and anything else after its file's name."""
    by_file = []
    for report in comparison.reports:
        failing = [*alarms(report), *findings.differences(report), findings.nonfinite(report)]
        sentences = [*headline(report), *failing, *map(printable, report.notes)]
        by_file.append([Remark(text, text in failing) for text in dict.fromkeys(sentences) if text])
    shared = [remark for remark in by_file[0] if all(remark in others for others in by_file)]
    own = [
        remark._replace(text=f"{name}: {remark.text}")
        for name, remarks_of_file in zip(short_names(comparison), by_file, strict=True)
        for remark in remarks_of_file
        if remark not in shared
    ]
    return sorted(own + shared, key=lambda remark: not remark.is_alarm)


def _kl(record: Row, key: str) -> str:
    return "0" if record.get(key) == 0 else nats(record, key) or "NaN"


def _figure(record: Row, key: str, spec: str) -> str:
    return "NaN" if record.get(key) is None else format(record[key], spec)

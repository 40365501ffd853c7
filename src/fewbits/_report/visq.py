"""One metric of a diff in visq's own JSON, which its viewer opens."""

from __future__ import annotations

import json
import math
from pathlib import PurePath
from typing import TYPE_CHECKING

from fewbits._report.palette import COLOURS, slots
from fewbits._report.rows import Row
from fewbits._words import first_few

if TYPE_CHECKING:
    from fewbits._report.report import Report


def render(report: Report, metric: str) -> str:
    """Values are not rounded to visq's four decimals, which would turn a small MSE into 0."""
    values = {row["name"]: _value(row, metric) for row in report.rows}
    errors = {name: value for name, value in values.items() if value is not None}
    if missing := [name for name in values if name not in errors]:
        raise ValueError(f"visq's JSON cannot hold the {metric.upper()} of {first_few(missing)}, which is not finite")
    lowest = min(errors.values()) if metric in ("mse", "tae") else 0.0
    highest = 1.0 if metric == "mpeir" else max(errors.values())
    if lowest >= highest:  # The viewer needs a range even for a model with no error.
        lowest, highest = 0.0, highest or 1.0
    scheme = [{"b": b, "e": e, "c": colour} for (b, e), colour in zip(slots(lowest, highest), COLOURS, strict=True)]
    meta = {"model": PurePath(report.source).name, "metric": metric.upper(), "colorscheme": scheme}
    return json.dumps({"meta": meta, "error": [errors]}, indent=2, allow_nan=False) + "\n"


def _value(row: Row, metric: str) -> float | None:
    # visq weighs samples equally, where a report pools their elements.
    mse: float | None = row.get("sample_mse", row["mse"])
    if metric == "srmse":
        return None if mse is None else math.sqrt(mse) / row["scale"]
    return mse if metric == "mse" else row[metric]

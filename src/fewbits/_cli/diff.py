"""`fewbits diff`."""

import math
import sys
from pathlib import Path
from typing import Any

from fewbits._analysis import diff
from fewbits._cli.arguments import VISQ_METRICS
from fewbits._cli.output import progress_bar, publish
from fewbits._files import check_folder, write_atomically
from fewbits._report import Report, check_destination, label, quality, visq
from fewbits._sources.dumps import missing_scale
from fewbits._words import counted, first_few


def run(
    reference: str, actual: str, outputs: list[str], names: list[str], min_sqnr: float | None, **options: Any
) -> int:
    if min_sqnr is not None and math.isnan(min_sqnr):
        raise ValueError("--min-sqnr must be a number, not nan")
    for output in outputs:
        check_destination(output)
    visq_paths = {metric: check_folder(path) for metric in VISQ_METRICS if (path := options.pop(f"{metric}_output"))}
    with progress_bar() as progress:
        report = diff(reference, actual, names=dict(map(_pair, names)), progress=progress, **options)
    publish(report, outputs)
    for metric, path in visq_paths.items():
        if metric == "srmse" and (unscaled := [row["name"] for row in report.rows if "scale" not in row]):
            raise missing_scale(Path(actual), unscaled)
        write_atomically(path, visq.render(report, metric).encode())
    return 0 if min_sqnr is None or _passes(report, min_sqnr) else 1


def _pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise ValueError(f"--name takes REFERENCE=ACTUAL, not {text!r}")
    return ours, theirs


def _passes(report: Report, min_sqnr: float) -> bool:
    failed = [row for row in report.rows if quality(row) < min_sqnr or quality(row) == -math.inf]
    if failed:
        names = first_few([label(row) for row in sorted(failed, key=quality)], 2)
        print(f"failed: {counted(len(failed), 'tensor')} below {min_sqnr:g} dB: {names}", file=sys.stderr)
    return not failed

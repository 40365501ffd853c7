"""`fewbits diff`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewbits._analysis import diff
from fewbits._architectures.gguf_embedders import gives_embeddings
from fewbits._checkpoints import open_source
from fewbits._checkpoints.files.dumps import is_dump, missing_scale
from fewbits._cli.arguments import VISQ_METRICS
from fewbits._cli.cluster import cluster
from fewbits._cli.gates import Gates
from fewbits._cli.output import publish
from fewbits._cli.progress import progress_shown
from fewbits._files import write_atomically
from fewbits._outputs import check_output
from fewbits._report import Comparison, Report, check_comparison_destination, check_destination, visq
from fewbits._text.names import names_in
from fewbits._words import printable


def run(
    reference: str,
    actuals: list[str],
    outputs: list[str],
    names: list[str],
    min_sqnr: float | None,
    max_kl: float | None,
    min_cosine: float | None,
    scheduler: str | None,
    **options: Any,
) -> int:
    gates = Gates(min_sqnr, max_kl, min_cosine)
    gates.check_values(has_text=options["text"] is not None)
    are_several = len(actuals) > 1
    inputs = reference, *actuals, *names_in(options["text"]), options["inputs"]
    check = check_comparison_destination if are_several else check_destination
    for output in outputs:
        check(output, *inputs)
    visq_paths = {m: check_output(path, *inputs) for m in VISQ_METRICS if (path := options.pop(f"{m}_output"))}
    if visq_paths and are_several:
        raise ValueError(f"--{next(iter(visq_paths))}-output is for one ACTUAL, not {len(actuals)}")
    # Opening a folder or a hub id twice is slow, and --max-kl nearly always fits them.
    if min_cosine is not None or (max_kl is not None and os.path.isfile(reference)):
        gates.check_fit(reference, embeds=gives_embeddings(open_source(reference).gguf or {}))

    actual: Any = actuals if are_several else actuals[0]
    with cluster(scheduler) as executor, progress_shown() as progress:
        found = diff(reference, actual, names=dict(map(_pair, names)), executor=executor, progress=progress, **options)
    publish(found, outputs)
    reports = found.reports if isinstance(found, Comparison) else [found]
    _write_visq(reports[0], actuals[0], visq_paths)

    are_dumps = any(map(is_dump, (reference, *actuals)))
    status = 0
    for report in reports:
        which = f"{report.actual}: " if are_several else ""
        for failure in gates.failures(report, are_dumps=are_dumps):
            print(printable(f"failed: {which}{failure}"), file=sys.stderr)
            status = 1
    return status


def _pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise ValueError(f"--name takes REFERENCE=ACTUAL, not {text!r}")
    return ours, theirs


def _write_visq(report: Report, actual: str, paths: dict[str, Path]) -> None:
    for metric, path in paths.items():
        shown = _with_scales(report, actual) if metric == "srmse" else report
        write_atomically(path, visq.render(shown, metric).encode())


def _with_scales(report: Report, actual: str) -> Report:
    """A graph may leave some tensors in floats, which have no SRMSE. A dump folder must give every scale."""
    scaled = [row for row in report.rows if "scale" in row]
    if report.graph is None and len(scaled) < len(report.rows):
        raise missing_scale(Path(actual), [row["name"] for row in report.rows if "scale" not in row])
    if not scaled:
        raise ValueError(f"{actual} stores a scale for no activation, so it has no SRMSE")
    return replace(report, rows=scaled)

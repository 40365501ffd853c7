"""`fewbits diff`."""

import math
import shlex
import sys
from pathlib import Path
from typing import Any

from fewbits._analysis import diff
from fewbits._checkpoints.files.dumps import is_dump, missing_scale
from fewbits._cli.arguments import VISQ_METRICS
from fewbits._cli.cluster import cluster
from fewbits._cli.output import publish
from fewbits._cli.progress import progress_shown
from fewbits._files import write_atomically
from fewbits._outputs import check_output
from fewbits._report import Report, check_destination, label, quality, visq
from fewbits._report.gaps import DIFFERS, IN_THE_KL, NOT_COMPARED, differences_with, uncompared_weights, unknown_methods
from fewbits._text.names import names_in
from fewbits._words import counted, first_few, printable


def run(
    reference: str,
    actual: str,
    outputs: list[str],
    names: list[str],
    min_sqnr: float | None,
    max_kl: float | None,
    scheduler: str | None,
    **options: Any,
) -> int:
    if min_sqnr is not None and math.isnan(min_sqnr):
        raise ValueError("--min-sqnr must be a number, not nan")
    if max_kl is not None and (options["text"] is None or not max_kl >= 0):
        raise ValueError("--max-kl needs --text, and a number that is not negative")
    inputs = reference, actual, *names_in(options["text"])
    for output in outputs:
        check_destination(output, *inputs)
    visq_paths = {m: check_output(path, *inputs) for m in VISQ_METRICS if (path := options.pop(f"{m}_output"))}
    with cluster(scheduler) as executor, progress_shown() as progress:
        report = diff(reference, actual, names=dict(map(_pair, names)), executor=executor, progress=progress, **options)
    publish(report, outputs)
    for metric, path in visq_paths.items():
        if metric == "srmse" and (unscaled := [row["name"] for row in report.rows if "scale" not in row]):
            raise missing_scale(Path(actual), unscaled)
        write_atomically(path, visq.render(report, metric).encode())
    verdicts = [min_sqnr is None or _passes(report, min_sqnr), max_kl is None or _is_within(report.kl, max_kl)]
    # Dump folders hold activations, which a quantized graph may rightly lack.
    if (min_sqnr is not None or max_kl is not None) and not (is_dump(reference) or is_dump(actual)):
        verdicts.append(_covers_all_weights(report))
        verdicts.append(_is_the_same_model(report, judges_kl=max_kl is not None))
    return 0 if all(verdicts) else 1


def _pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise ValueError(f"--name takes REFERENCE=ACTUAL, not {text!r}")
    return ours, theirs


def _covers_all_weights(report: Report) -> bool:
    gaps, methods = uncompared_weights(report), unknown_methods(report)
    for method in map(printable, methods):
        way_out = f"To judge by the tensors alone, give --exclude {method}"
        print(f"failed: fewbits does not know the quantization method {method}. {way_out}.", file=sys.stderr)
    for cause, names in gaps.items():
        listed = f"{counted(len(names), 'weight')} {cause}: {printable(first_few(names, 2))}"
        print(f"failed: {listed}. To judge the rest without them, use --exclude.", file=sys.stderr)
    return not (gaps or methods)


def _is_the_same_model(report: Report, judges_kl: bool) -> bool:
    verbs = {DIFFERS: "differs", NOT_COMPARED: "not compared"}
    if not judges_kl:
        verbs[IN_THE_KL] = "not compared without --max-kl"
    failures = differences_with(report, *verbs)
    for entry in failures:
        name = shlex.quote(entry["name"])
        cause = f"{entry['name']} {verbs[entry['status']]}: {entry['detail']}"
        print(printable(f"failed: {cause}. To judge without that, give --exclude {name}."), file=sys.stderr)
    return not failures


def _is_within(kl: float | None, max_kl: float) -> bool:
    if kl is None or kl > max_kl:
        print(f"failed: the KL is {'not finite' if kl is None else f'{kl:.4g}, above {max_kl:g}'}", file=sys.stderr)
    return kl is not None and kl <= max_kl


def _passes(report: Report, min_sqnr: float) -> bool:
    failed = [row for row in report.rows if quality(row) < min_sqnr or quality(row) == -math.inf]
    if failed:
        names = first_few([label(row) for row in sorted(failed, key=quality)], 2)
        print(f"failed: {counted(len(failed), 'tensor')} below {min_sqnr:g} dB: {names}", file=sys.stderr)
    return not failed

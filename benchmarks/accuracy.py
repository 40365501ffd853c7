"""How good the exports and the predictions are. docs/performance.md gives the method. It takes over an hour."""

import argparse
import dataclasses
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from scipy.stats import spearmanr

import fewbits
from fewbits._analysis.analyze import DEFAULT_SCHEMES
from fewbits._targets.compressed_tensors.target import USUAL_SCHEMES
from figures import Table, parse_options
from models import GRANITE, SMOLLM
from peers import run_llm_compressor
from scoring import Scorer
from timing import FEWBITS, run

TARGET = "compressed-tensors"
#: The observers with which llm-compressor's GPTQ has the least KL.
BEST_OBSERVERS = {"mxfp4": "imatrix_mse", "nvfp4": "nvfp4_expanded_imatrix"}


def calibrated(side: str, model: str, scheme: str, options: Namespace) -> dict[str, float]:
    """Return the processor minutes of our export or the peer's, and its KL on each text."""
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "out")
        if side == "peer":
            arguments = model, options.calibration, scheme, out, BEST_OBSERVERS[scheme]
            done = run_llm_compressor(options.peer_python, "llm_compressor_gptq.py", *arguments)
        else:
            flags = "-f", scheme, "--text", options.our_text, "--effort", options.effort, "--target", TARGET
            done = run(*FEWBITS, "quantize", model, *flags, "-o", out)
        found = {"minutes": done.processor_seconds / 60}
        for kind, text in texts_to_score(options).items():
            found[kind] = Scorer(model, text).of_export(out)
    return found


def texts_to_score(options: Namespace) -> dict[str, str]:
    texts = {"prose": options.evaluation}
    if options.code:
        texts["code"] = options.code
    return texts


def against_peer(name: str, model: str, schemes: Sequence[str], options: Namespace) -> None:
    table = Table(name, options, publish=bool(options.peer_python and options.code))
    rows = []
    for scheme in options.scheme or schemes:
        ours = table.measure(f"{scheme}, ours", calibrated, "ours", model, scheme, options)
        theirs = None
        if options.peer_python:
            theirs = table.measure(f"{scheme}, the peer", calibrated, "peer", model, scheme, options)
        for kind in texts_to_score(options):
            their_kl = f"{theirs[kind]:#.3g}" if theirs else ""
            ratio = f"{ours[kind] / theirs[kind]:.2f}" if theirs else ""
            rows.append([scheme, f"KL on {kind}", their_kl, f"{ours[kind]:#.3g}", ratio])
        their_minutes = f"{theirs['minutes']:.1f}" if theirs else ""
        rows.append([scheme, "processor minutes", their_minutes, f"{ours['minutes']:.1f}", ""])
    table.finish([Path(model).name, "figure", "llm-compressor's best", "ours", "ratio"], rows)


def calibration(options: Namespace) -> None:
    against_peer("accuracy-smollm", options.model, ("mxfp4", "nvfp4"), options)


def granite(options: Namespace) -> None:
    against_peer("accuracy-granite", GRANITE, ("mxfp4",), options)


def prediction(options: Namespace) -> None:
    def each_alone() -> dict[str, float]:
        return scorer.each_alone(lambda weight: fewbits.fake_quantize(weight, "mxfp4"))

    table = Table("prediction", options)
    scorer = Scorer(options.model, options.evaluation)
    measured = table.measure("each projection alone", each_alone)
    report = fewbits.analyze(options.model, "mxfp4", text=options.calibration)
    predictions = {row["name"]: row for row in report.rows if "kl" in row}

    def correlation(metric: str) -> float:
        return abs(spearmanr([predictions[name][metric] for name in measured], list(measured.values()))[0])

    with tempfile.TemporaryDirectory() as work:
        # The prediction is for the plain rule, and an export would search for its scales.
        fewbits.export(options.model, "mxfp4:scale=floor", Path(work, "all"), target=TARGET)
        total = scorer.of_export(Path(work, "all"))
    predicted = report.totals[0]["kl"]
    rows = [
        ["Spearman of `kl` with the KL of each projection alone", f"{correlation('kl'):.3f}"],
        ["the same for SQNR", f"{correlation('sqnr'):.3f}"],
        [f"sum of `kl` ({predicted:.3f}) off the measured total ({total:.3f})", f"{abs(predicted / total - 1):.3f}"],
    ]
    table.finish(["prediction", "figure"], rows)


def plans(options: Namespace) -> None:
    """Plan from the schemes that `quantize --bits` chooses among, and from those that `analyze` takes by default."""
    menus = {"`--bits`": USUAL_SCHEMES, "`analyze`": DEFAULT_SCHEMES}
    scorer = Scorer(options.model, options.evaluation)

    @cache
    def report_on(menu: str) -> fewbits.Report:
        return fewbits.analyze(options.model, menus[menu], text=options.calibration)

    def row(menu: str, bits: float) -> list[str]:
        report = report_on(menu)
        without_kl = dataclasses.replace(report, rows=[each | {"kl": None} for each in report.rows])
        from_kl = fewbits.plan(report, bits=bits)
        from_sqnr = fewbits.plan(without_kl, bits=bits)
        kls = from_kl.kl, scorer.of_plan(from_kl), scorer.of_plan(from_sqnr)
        return [menu, str(bits), *(f"{kl:.4f}" for kl in kls)]

    table = Table("plans", options)
    rows = [table.measure(f"{menu}, {bits}", row, menu, bits) for menu in menus for bits in (4.5, 5, 6)]
    table.finish(["schemes of", "bits", "predicted", "measured, plan from `kl`", "measured, plan from SQNR"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calibration, granite, prediction, plans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--code", help="a file of source code to score on too")
    parser.add_argument("--model", default=SMOLLM, help="for every part but `granite`")
    parser.add_argument("--scheme", action="append", choices=BEST_OBSERVERS)
    parser.add_argument("--effort", choices=("fast", "default", "max"), default="default")
    parser.add_argument("--our-text", default="auto", help="what fewbits calibrates on, such as the first file")
    parser.add_argument("--peer-python", help="a Python that has llm-compressor")
    parser.add_argument("--only", action="append", choices=parts)
    options = parse_options(parser)
    for name in options.only or parts:
        parts[name](options)

"""How good the exports and the predictions are. docs/performance.md gives the method. It takes 80 minutes."""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from scipy.stats import spearmanr
from transformers import AutoConfig, AutoTokenizer

import fewbits
from fewbits._analysis.analyze import DEFAULT_SCHEMES
from fewbits._engines.samples import TokenLimits, samples_of
from fewbits._engines.transformers.tokenizer import FolderTokenizer
from fewbits._targets.compressed_tensors.target import USUAL_SCHEMES
from fewbits._text.sources import read_text
from fewbits._text.tokenizing import Packer
from scoring import LENGTH, Scorer
from timing import against, print_machine, print_table, run

CT, SMOLLM = "compressed-tensors", "HuggingFaceTB/SmolLM2-135M-Instruct"


#: For each effort: its text, the most KL for MXFP4 and NVFP4 on SmolLM2-135M, and the most time over the peer's.
EFFORTS = {
    "fast": ("the file", {"mxfp4": 0.16, "nvfp4": 0.063}, 0.35),
    "default": ("auto", {"mxfp4": 0.12, "nvfp4": 0.054}, 1.25),
    "max": ("auto", {"mxfp4": 0.095, "nvfp4": 0.040}, 6),
}
#: The observers with which llm-compressor's GPTQ has the least KL.
BEST_OBSERVERS = {"mxfp4": "imatrix_mse", "nvfp4": "nvfp4_expanded_imatrix"}


def calibration(options, scorer, work):
    scorers = [scorer, *(Scorer(options.model, text) for text in options.also or ())]

    def scores(folder):
        return [each.of_export(folder) for each in scorers]

    for scheme in options.scheme or ("mxfp4", "nvfp4"):
        rows, peer_seconds = [], None
        for peer in (options.peer or ("best", "default")) if options.peer_python else ():
            folder = work / f"{scheme}-peer-{peer}"
            seconds = run_peer(options, scheme, folder, *[BEST_OBSERVERS[scheme]] * (peer == "best"))
            peer_seconds = seconds if peer == "default" else peer_seconds
            kls = [f"{kl:.4f}" for kl in scores(folder)]
            rows.append([f"llm-compressor, {peer}", "the file", *kls, "", f"{seconds:.0f}", "", ""])
            print(rows[-1], file=sys.stderr, flush=True)
        for effort in options.effort or EFFORTS:
            (text, most_kl, most_time), ours = EFFORTS[effort], work / f"{scheme}-{effort}"
            arguments = "-f", scheme, "--text", options.calibration if text == "the file" else text, "--effort", effort
            seconds = run(
                sys.executable, "-m", "fewbits", "quantize", options.model, *arguments, "--target", CT, "-o", ours
            )[1]
            kls, has_targets = scores(ours), options.model == SMOLLM
            ratio = peer_seconds and seconds / peer_seconds
            timing = [f"{ratio:.2f}", against(ratio, at_most=most_time) * has_targets] if ratio else ["", ""]
            target = against(kls[0], at_most=most_kl[scheme]) * has_targets
            rows.append([f"`{effort}`", text, *(f"{kl:.4f}" for kl in kls), target, f"{seconds:.0f}", *timing])
            print(rows[-1], file=sys.stderr, flush=True)
        others = [f"on {Path(text).name}" for text in options.also or ()]
        print_table([scheme, "text", "KL", *others, "target", "seconds", "of the peer's", "target"], rows)


def write_rows(options, rows):
    """The tokens of the rows of the file that we calibrate on, for the peer."""
    packer = Packer(FolderTokenizer(AutoTokenizer.from_pretrained(options.model)))
    limits = TokenLimits(AutoConfig.from_pretrained(options.model).vocab_size)
    samples = samples_of(read_text(options.calibration, 16, LENGTH), packer, limits, spread=True)
    rows.write_text(json.dumps(samples.tokens.tolist()))


def run_peer(options, scheme, folder, *observer):
    write_rows(options, rows := folder.with_suffix(".json"))
    script = Path(__file__).with_name("llm_compressor_gptq.py")
    return run(options.peer_python, script, options.model, rows, scheme, folder, *observer)[1]


def prediction(options, scorer, work):
    report = fewbits.analyze(options.model, "mxfp4", text=options.calibration)
    rows = {row["name"]: row for row in report.rows if "kl" in row}
    measured = scorer.each_alone(lambda weight: fewbits.fake_quantize(weight, "mxfp4"))
    by_kl, by_sqnr = (
        abs(spearmanr([rows[n][key] for n in measured], [*measured.values()])[0]) for key in ("kl", "sqnr")
    )
    # The prediction is for the plain rule, and an export would search for its scales.
    fewbits.export(options.model, "mxfp4:scale=floor", work / "all", target=CT)
    total, predicted = scorer.of_export(work / "all"), report.totals[0]["kl"]
    gap = abs(predicted / total - 1)
    figures = [
        ["Spearman of `kl` with the KL of each projection alone", f"{by_kl:.3f}", against(by_kl, at_least=0.9)],
        ["the same for SQNR", f"{by_sqnr:.3f}", ""],
        [
            f"sum of `kl` ({predicted:.3f}) off the measured total ({total:.3f})",
            f"{gap:.3f}",
            against(gap, at_most=0.2),
        ],
    ]
    print_table(["prediction", "figure", "target"], figures)


def plans(options, scorer, work):
    """From the schemes that `quantize --bits` chooses among, and from those that `analyze` takes by default."""
    menus, rows = {"`--bits`": USUAL_SCHEMES, "`analyze`": DEFAULT_SCHEMES}, []
    for name, menu in menus.items():
        report = fewbits.analyze(options.model, menu, text=options.calibration)
        without = dataclasses.replace(report, rows=[row | {"kl": None} for row in report.rows])
        for bits in (4.5, 5, 6):
            chosen = [fewbits.plan(each, bits=bits) for each in (report, without)]
            rows.append([name, str(bits), f"{chosen[0].kl:.4f}", *(f"{scorer.of_plan(each):.4f}" for each in chosen)])
    print_table(["schemes of", "bits", "predicted", "measured, plan from `kl`", "measured, plan from SQNR"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calibration, prediction, plans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--also", action="append", help="a further text to score calibration on")
    parser.add_argument("--scheme", action="append", choices=("mxfp4", "nvfp4"))
    parser.add_argument("--effort", action="append", choices=EFFORTS)
    parser.add_argument("--peer-python", help="a Python that has llm-compressor")
    parser.add_argument("--peer", action="append", choices=("best", "default"), help="its observers")
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    print_machine()
    scorer = Scorer(options.model, options.evaluation)
    for name in options.only or parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](options, scorer, Path(work))

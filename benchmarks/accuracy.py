"""How good the exports and the predictions are. docs/performance.md gives the method. It takes 45 minutes."""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scipy.stats import spearmanr

import fewbits
from fewbits._analysis.analyze import DEFAULT_SCHEMES
from fewbits._checkpoints import contents, open_source
from fewbits._checkpoints.gguf.write import GgufWriter
from fewbits._checkpoints.targets import TARGETS
from scoring import LENGTH, SAMPLES, Scorer
from timing import against, print_machine, print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from llama_logits import mean_kl

CT = "compressed-tensors"


def run(*command):
    """Its output, and the seconds that it took."""
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr, time.perf_counter() - start


def calibration(options, scorer, work):
    rows = []
    for scheme, target in (("mxfp4", 0.165), ("nvfp4", 0.065)):
        ours, theirs, plain = (work / f"{scheme}-{name}" for name in ("ours", "theirs", "plain"))
        fewbits.export(options.model, scheme, plain, target=CT)
        arguments = options.model, "-f", scheme, "--text", options.calibration, "--target", CT, "-o", ours
        seconds, kl = run(sys.executable, "-m", "fewbits", "quantize", *arguments)[1], scorer.of_export(ours)
        peer = ["", ""]
        if options.peer_python:
            script = Path(__file__).with_name("llm_compressor_gptq.py")
            taken = run(options.peer_python, script, options.model, options.calibration, scheme, theirs)[1]
            peer = [f"{scorer.of_export(theirs):.3f}", f"{taken:.0f}"]
        ours = f"{kl:.4f}", against(kl, at_most=target), f"{seconds:.0f}"
        rows.append([scheme, f"{scorer.of_export(plain):.3f}", *ours, *peer])
    print_table(["format", "KL without text", "KL", "target", "seconds", "llm-compressor's KL", "its seconds"], rows)


def prediction(options, scorer, work):
    report = fewbits.analyze(options.model, "mxfp4", text=options.calibration)
    rows = {row["name"]: row for row in report.rows if "kl" in row}
    measured = scorer.each_alone(lambda weight: fewbits.fake_quantize(weight, "mxfp4"))
    by_kl, by_sqnr = (
        abs(spearmanr([rows[n][key] for n in measured], [*measured.values()])[0]) for key in ("kl", "sqnr")
    )
    fewbits.export(options.model, "mxfp4", work / "all", target=CT)
    total, predicted = scorer.of_export(work / "all"), report.totals[0]["kl"]
    gap = abs(predicted / total - 1)
    figures = [
        ["Spearman of `kl` with the KL of each projection alone", f"{by_kl:.3f}", against(by_kl, at_least=0.85)],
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
    menus, rows = {"`--bits`": TARGETS[CT].menu, "`analyze`": DEFAULT_SCHEMES}, []
    for name, menu in menus.items():
        report = fewbits.analyze(options.model, menu, text=options.calibration)
        without = dataclasses.replace(report, rows=[row | {"kl": None} for row in report.rows])
        for bits in (4.5, 5, 6):
            chosen = [fewbits.plan(each, bits=bits) for each in (report, without)]
            rows.append([name, str(bits), f"{chosen[0].kl:.4f}", *(f"{scorer.of_plan(each):.4f}" for each in chosen)])
    print_table(["schemes of", "bits", "predicted", "measured, plan from `kl`", "measured, plan from SQNR"], rows)


def gguf(options, scorer, work):
    def save_logits(model, path):
        flags = "-f", options.evaluation, "-c", LENGTH, "--chunks", SAMPLES, "--kl-divergence-base", path
        run("llama-perplexity", "-m", model, *flags)
        return path

    original, matrix = work / "bf16.gguf", work / "imatrix.gguf"
    write_unquantized(options.model, original)
    run("llama-imatrix", "-m", original, "-f", options.calibration, "-c", LENGTH, "--chunks", 16, "-o", matrix)
    reference = save_logits(original, work / "reference.logits")
    rows = []
    for scheme in ("mxfp4", "nvfp4", "iq4_nl"):
        ours, theirs = work / f"{scheme}.gguf", work / f"{scheme}-theirs.gguf"
        fewbits.export(options.model, scheme, ours, target="gguf", text=options.calibration)
        types = "--tensor-type", f"(attn|ffn)_={scheme}", "--token-embedding-type", "bf16"
        run("llama-quantize", "--imatrix", matrix, *types, original, theirs, "Q8_0")
        rows.append([scheme])
        for path in (ours, theirs):
            kl = mean_kl(reference, save_logits(path, work / "actual.logits"))
            rows[-1] += [f"{kl:.3f}", f"{path.stat().st_size / 1e6:.1f}"]
    print_table(["GGUF", "KL", "MB", "llama-quantize's KL", "its MB"], rows)


def write_unquantized(source, path):
    """llama-quantize starts from a GGUF, and llama.cpp's packages have no converter."""
    checkpoint = open_source(source, whole_model=True)
    writer = GgufWriter(checkpoint)
    checkpoint = writer.arrange(checkpoint, {})[0]
    for name, slot in writer.lay_out(checkpoint, path).items():
        contents.write(checkpoint[name], None, slot)
    writer.complete(path)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calibration, prediction, plans, gguf)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", help="a Python that has llm-compressor")
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    print_machine()
    scorer = Scorer(options.model, options.evaluation)
    for name in options.only or parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](options, scorer, Path(work))

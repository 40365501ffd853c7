"""The KL of the schemes that people serve in vLLM, against llm-compressor's. docs/performance.md gives the method."""

import argparse
import sys
import tempfile
from pathlib import Path

from accuracy import SMOLLM, write_rows
from scoring import Scorer
from timing import against, print_machine, print_table, run

#: Our arguments, llm-compressor's preset, and the most that our KL may be of theirs.
SCHEMES = {
    "nvfp4": (("-f", "nvfp4", "--activations", "nvfp4"), "NVFP4", 0.7),
    "mxfp4": (("-f", "mxfp4", "--activations", "mxfp4"), "MXFP4", 0.7),
    "int8": (("-f", "int8", "--activations", "int8"), "W8A8", 0.7),
    "int4": (("-f", "int4:block=64"), "W4A16", 0.7),
    "fp8": (("-f", "fp8_e4m3", "--activations", "fp8_e4m3"), "FP8_DYNAMIC", 1.0),
}
RECIPES = ("GPTQ", "SmoothQuant", "AWQ")


def kl_by(method, scheme, options, scorer):
    """`method` is one of their recipes, or one of our efforts."""
    arguments, preset, _ = SCHEMES[scheme]
    with tempfile.TemporaryDirectory() as work:
        rows, out = Path(work, "rows.json"), Path(work, "out")
        if method in RECIPES:
            write_rows(options, rows)
            script = Path(__file__).with_name("llm_compressor_recipes.py")
            seconds = run(options.peer_python, script, options.model, rows, preset, method, out)[1]
        else:
            calibration = "--text", options.calibration, "--effort", method
            seconds = run(
                sys.executable, "-m", "fewbits", "quantize", options.model, *arguments, *calibration, "-o", out
            )[1]
        kl = scorer.as_transformers_runs(out)
    print(f"{scheme}, {method}: KL {kl:.5f} after {seconds:.0f} s", file=sys.stderr, flush=True)
    return kl


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--scheme", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--effort", nargs="*", choices=("fast", "default", "max"), default=["default"])
    parser.add_argument("--peer-python", help="a Python that has llm-compressor")
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=RECIPES)
    options = parser.parse_args()
    print_machine()
    scorer, recipes, table = Scorer(options.model, options.evaluation), options.recipe * bool(options.peer_python), []
    for scheme in options.scheme:
        theirs, ours = ([kl_by(each, scheme, options, scorer) for each in side] for side in (recipes, options.effort))
        ratio = ours and theirs and ours[-1] / min(theirs)
        verdict = [f"{ratio:.2f}", against(ratio, at_most=SCHEMES[scheme][2])] if ratio else ["", ""]
        table.append([scheme, *(f"{kl:.4f}" for kl in (*theirs, *ours)), *verdict])
    print_table(["scheme", *recipes, *options.effort, "over their best", "target"], table)

"""The KL of the schemes that people serve in vLLM, against llm-compressor's. docs/performance.md gives the method."""

import argparse
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from figures import Table, parse_options
from models import GRANITE, SMOLLM
from peers import run_llm_compressor
from scoring import Scorer
from timing import FEWBITS, run


class Scheme(NamedTuple):
    label: str
    our_flags: tuple[str, ...]
    their_preset: str


SCHEMES = {
    "nvfp4": Scheme("NVFP4 W4A4", ("-f", "nvfp4", "--activations", "nvfp4"), "NVFP4"),
    "mxfp4": Scheme("MXFP4 W4A4", ("-f", "mxfp4", "--activations", "mxfp4"), "MXFP4"),
    "int8": Scheme("INT8 W8A8", ("-f", "int8", "--activations", "int8"), "W8A8"),
    "int4": Scheme("int4, groups of 64", ("-f", "int4:block=64"), "W4A16"),
    "fp8": Scheme("FP8 W8A8", ("-f", "fp8_e4m3", "--activations", "fp8_e4m3"), "FP8_DYNAMIC"),
}
RECIPES = ("GPTQ", "SmoothQuant", "AWQ")
#: The schemes that the page's table has for each model.
ROWS = {SMOLLM: tuple(SCHEMES), GRANITE: ("int4",)}


def kl_by(method: str, model: str, scheme: Scheme, options: Namespace) -> float:
    """`method` is one of their recipes, or "ours"."""
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "out")
        if method == "ours":
            flags = *scheme.our_flags, "--text", options.calibration, "--effort", options.effort
            run(*FEWBITS, "quantize", model, *flags, "-o", out)
        else:
            arguments = model, options.calibration, scheme.their_preset, method, out
            run_llm_compressor(options.peer_python, "llm_compressor_recipes.py", *arguments)
        return Scorer(model, options.evaluation).as_transformers_runs(out)


def compare(options: Namespace) -> None:
    table = Table("serving", options, publish=bool(options.peer_python))
    recipes = options.recipe if options.peer_python else ()
    methods = *recipes, "ours"
    rows = []
    for model in options.model or ROWS:
        for name in options.scheme or ROWS.get(model, SCHEMES):
            scheme = SCHEMES[name]
            kls = [table.measure(f"{model}, {name}, {each}", kl_by, each, model, scheme, options) for each in methods]
            *theirs, ours = kls
            ratio = f"{ours / min(theirs):.2f}" if theirs else ""
            rows.append([Path(model).name, scheme.label, *(f"{kl:#.3g}" for kl in kls), ratio])
    table.finish(["model", "scheme", *methods, "over their best"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", action="append", help="a hub id or a folder")
    parser.add_argument("--scheme", nargs="+", choices=SCHEMES)
    parser.add_argument("--effort", choices=("fast", "default", "max"), default="default")
    parser.add_argument("--peer-python", help="a Python that has llm-compressor")
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=RECIPES)
    compare(parse_options(parser))

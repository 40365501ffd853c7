"""The GGUF that `fewbits analyze` recommends without text, against llama-quantize's next larger preset."""

import argparse
import importlib.util
import shlex
import sys
import tempfile
from pathlib import Path

from timing import against, print_machine, print_table

# An import of "gguf" gives the package, so the script of that name is loaded by its path.
spec = importlib.util.spec_from_file_location("gguf_benchmark", Path(__file__).with_name("gguf.py"))
gguf_benchmark = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gguf_benchmark)

MODELS = gguf_benchmark.SMOLLM, gguf_benchmark.GRANITE
#: llama-quantize's presets from the least that is ever recommended without text.
PRESETS = "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"


def gguf_ladder(model):
    import fewbits

    return next(ladder for ladder in fewbits.analyze(model.name).advice["ladders"] if ladder["target"] == "gguf")


def written(model, rung):
    """Run the rung's own command, with its output in the working folder."""
    *words, _ = shlex.split(rung["command"])
    return model.made(f"advice-{rung['name']}.gguf", lambda out: (sys.executable, "-m", *words, out))


def next_larger(model, size):
    """Return the smallest of llama-quantize's files, made without an imatrix, that has at least this size."""
    for preset in PRESETS:
        path = model.made(f"plain-{preset}.gguf", lambda out, name=preset: ("llama-quantize", model.bf16, out, name))
        if path.stat().st_size >= size:
            break
    return preset, path


def compared(model, rung):
    ours = written(model, rung)
    size = ours.stat().st_size
    preset, theirs = next_larger(model, size)
    ratio = model.kl(ours) / model.kl(theirs)
    return [
        model.folder.name,
        rung["name"],
        f"{rung['bytes'] / 1e6:.2f}",
        f"{size / 1e6:.2f}",
        f"{model.kl(ours):.4f}",
        preset,
        f"{theirs.stat().st_size / 1e6:.2f}",
        f"{model.kl(theirs):.4f}",
        f"{ratio:.2f}",
        against(ratio, at_most=1),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file, as for gguf.py, whose working folder this can share")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", action="append", help="a hub id; by default SmolLM2-135M and granite-4.0-350m")
    parser.add_argument("--work", type=Path, help="a folder that keeps the files, so that a later run goes on")
    options = parser.parse_args()
    print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        options.work = options.work or Path(temporary)
        for name in options.model or MODELS:
            model = gguf_benchmark.Model(name, options)
            ladder = gguf_ladder(model)
            rung = next(rung for rung in ladder["rungs"] if rung["name"] == ladder["recommended"])
            rows.append(compared(model, rung))
    ours = ["recommended", "MB, as advised", "as written", "KL"]
    print_table(["model", *ours, "next larger preset", "its MB", "its KL", "ratio", "target"], rows)

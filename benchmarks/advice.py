"""The advice of `fewbits analyze`: its time against an older release's, and its GGUF against llama-quantize's.

Give --older for the first, and two text files for the second.
"""

import argparse
import compileall
import io
import json
import os
import resource
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from gguf_models import GRANITE, SMOLLM, Model
from timing import against, print_machine, print_table

ROOT = Path(__file__).resolve().parents[1]
MODELS = SMOLLM, GRANITE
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


def print_kl(options):
    rows = []
    for name in options.model or MODELS:
        model = Model(name, options)
        ladder = gguf_ladder(model)
        rung = next(rung for rung in ladder["rungs"] if rung["name"] == ladder["recommended"])
        rows.append(compared(model, rung))
    ours = ["recommended", "MB, as advised", "as written", "KL"]
    print_table(["model", *ours, "next larger preset", "its MB", "its KL", "ratio", "target"], rows)


def sources_of(release, folder):
    """Return the `src` folder of a checkout, or of a git revision, which is unpacked into `folder`."""
    if (Path(release) / "src" / "fewbits").is_dir():
        return Path(release).resolve() / "src"
    archive = subprocess.run(["git", "-C", ROOT, "archive", release, "src"], capture_output=True)
    if archive.returncode:
        sys.exit(f"{release} is neither a checkout of fewbits nor a git revision")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def analyzed(sources, *arguments):
    """Run `fewbits analyze` from these sources. Return its seconds on the clock, and those of all its threads."""
    command = [sys.executable, "-m", "fewbits", "analyze", *map(str, arguments)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(sources)}, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def timed(label, model, older, report, rounds):
    """The releases take turns, so that both see the same machine."""
    # The first runs compile the kernels and fill the page cache.
    analyzed(older, model)
    analyzed(ROOT / "src", model, "-o", report)
    for ladder in json.loads(report.read_text())["advice"]["ladders"]:
        if ladder["recommended"] is None:
            sys.exit(f"{label} gets no advice for {ladder['runtime']}, so its time says nothing: {ladder['reason']}")

    theirs = []
    ours = []
    for _ in range(rounds):
        theirs.append(analyzed(older, model))
        ours.append(analyzed(ROOT / "src", model))
    their_clock, their_processor = map(min, zip(*theirs, strict=True))
    our_clock, our_processor = map(min, zip(*ours, strict=True))
    ratio = our_clock / their_clock
    return [
        label,
        f"{their_clock:.2f}",
        f"{our_clock:.2f}",
        f"{ratio:.2f}",
        against(ratio, at_most=2),
        f"{our_processor / their_processor:.2f}",
    ]


def print_times(options, temporary):
    from generated_llama import generate_llama

    older = sources_of(options.older, temporary / "older")
    for sources in (older, ROOT / "src"):
        # As pip does for an installed package.
        compileall.compile_dir(sources, quiet=1)
    report = temporary / "report.json"
    rows = [timed("SmolLM2-135M", SMOLLM, older, report, rounds=7)]
    large = generate_llama(temporary / "llama", options.gigabytes * 1e9, tokenizer_of=SMOLLM)
    gigabytes = (large / "model.safetensors").stat().st_size / 1e9
    rows.append(timed(f"a generated Llama of {gigabytes:.1f} GB", large, older, report, rounds=3))
    print_table(["default `analyze`", "older, seconds", "now", "ratio", "target", "ratio of processor time"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", nargs="?", help="a text file, as for gguf_files.py")
    parser.add_argument("evaluation", nargs="?", help="another, to score on")
    parser.add_argument("--model", action="append", help="a hub id; by default SmolLM2-135M and granite-4.0-350m")
    parser.add_argument("--work", type=Path, help="a folder that keeps the files, so that a later run goes on")
    parser.add_argument("--older", help="a checkout or a git revision to time against")
    parser.add_argument("--gigabytes", type=float, default=10, help="the size of the generated model that is timed")
    options = parser.parse_args()
    if not (options.older or options.calibration) or (options.calibration and not options.evaluation):
        parser.error("give --older, or two text files")
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        options.work = options.work or Path(temporary)
        if options.older:
            print_times(options, Path(temporary))
        if options.calibration:
            print_kl(options)

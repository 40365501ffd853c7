"""The advice of `fewbits analyze`: its time against an older revision's, and its GGUF against llama-quantize's.

Without text files, only the time is measured.
"""

import argparse
import json
import math
import shlex
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from huggingface_hub import snapshot_download

import fewbits
from figures import Table, parse_options
from generated_llama import LLAMA_3B, generate_llama
from gguf_models import Model
from models import GRANITE, SMOLLM
from peers import OLDER, current_sources, sources_of
from timing import FEWBITS, run, use_threads

#: llama-quantize's presets from the least that is ever recommended without text.
PRESETS = "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"


def next_larger(model: Model, size: int) -> tuple[str, Path]:
    """Return the smallest of llama-quantize's files, made without an imatrix, that has at least this size."""
    for preset in PRESETS:
        path = model.plain_file(preset)
        if path.stat().st_size >= size:
            break
    return preset, path


def kl_row(model: Model) -> list[str]:
    ladder = next(each for each in fewbits.analyze(model.name).advice["ladders"] if each["target"] == "gguf")
    rung = next(each for each in ladder["rungs"] if each["name"] == ladder["recommended"])
    # The rung's own command, with its output in the working folder.
    *words, _ = shlex.split(rung["command"])
    ours = model.made("advised.gguf", lambda out: (sys.executable, "-m", *words, out))
    size = ours.stat().st_size
    preset, theirs = next_larger(model, size)
    our_kl = model.kl(ours)
    their_kl = model.kl(theirs)
    our_cells = rung["name"], f"{rung['bytes'] / 1e6:.2f}, {size / 1e6:.2f}", f"{our_kl:#.3g}"
    their_cells = preset, f"{theirs.stat().st_size / 1e6:.2f}", f"{their_kl:#.3g}"
    return [model.label, *our_cells, *their_cells, f"{our_kl / their_kl:.2f}"]


def kl(options: Namespace, work: Path) -> None:
    table = Table("advice-kl", options)
    rows = [table.measure(name, kl_row, Model(name, options, work)) for name in options.model or (SMOLLM, GRANITE)]
    ours = "recommended", "MB, as advised and as written", "its KL"
    table.finish(["model", *ours, "llama-quantize's", "its MB", "its KL", "ratio"], rows)


def time_row(label: str, model: str | Path, older: Path, rounds: int) -> list[str]:
    def seconds(sources: Path, *flags: object) -> float:
        return run(*FEWBITS, "analyze", model, *flags, PYTHONPATH=sources).seconds

    current = current_sources()
    # The first runs compile the kernels and fill the page cache.
    seconds(older)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        seconds(current, "-o", report)
        ladders = json.loads(report.read_text())["advice"]["ladders"]
    for ladder in ladders:
        if ladder["recommended"] is None:
            sys.exit(f"{label} gets no advice for {ladder['runtime']}, so its time says nothing: {ladder['reason']}")

    # The revisions take turns, so that both see the same machine.
    pairs = [(seconds(current), seconds(older)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*pairs, strict=True))
    return [label, f"{ours:#.3g}", f"{theirs:#.3g}", f"{ours / theirs:.2f}"]


def time(options: Namespace, work: Path) -> None:
    def generated_row() -> list[str]:
        donor = Path(snapshot_download(SMOLLM, allow_patterns=["config.json", "tokenizer*.json"]))
        layer_bytes = 2 * sum(map(math.prod, LLAMA_3B.layer.values()))
        layers = max(1, int(options.gigabytes * 1e9 / layer_bytes))
        model = generate_llama(work / "llama", LLAMA_3B, layers, donor=donor)
        gigabytes = (model / "model.safetensors").stat().st_size / 1e9
        return time_row(f"a generated Llama of {gigabytes:.1f} GB", model, older, rounds=3)

    use_threads(2)
    table = Table("advice-time", options)
    older = sources_of(options.older, work / "older")
    rows = [
        table.measure(SMOLLM, time_row, Path(SMOLLM).name, SMOLLM, older, 7),
        table.measure("generated", generated_row),
    ]
    table.finish(["model", "seconds", "without planning", "ratio"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (time, kl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", nargs="?", help="a text file, as for gguf_files.py")
    parser.add_argument("evaluation", nargs="?", help="another, to score on")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--model", action="append", help="a hub id for `kl`; by default SmolLM2 and granite-4.0-350m")
    parser.add_argument("--older", default=OLDER, help="a checkout or a git revision to time against")
    parser.add_argument("--gigabytes", type=float, default=10, help="the size of the generated model that is timed")
    options = parse_options(parser)
    if not options.evaluation:
        if options.calibration or "kl" in (options.only or ()):
            parser.error("`kl` needs two text files")
        del parts["kl"]
    for name in options.only or parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](options, Path(work))

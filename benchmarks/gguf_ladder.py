"""A ladder against a run for each of its rungs: processor time and KL. See docs/performance.md."""

import argparse
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf

from figures import Table, parse_options
from models import SMOLLM
from timing import FEWBITS, run, use_threads

RUNGS = ("88MB", "96MB", "105MB", "120MB", "Q5_K_M")


def flags_of(rung: str) -> list[str]:
    is_size = rung[0].isdigit()
    return ["--size" if is_size else "-f", rung]


def source_of(options: Namespace, work: Path) -> str | Path:
    if options.route == "folder" or options.model.endswith(".gguf"):
        return options.model
    path = work / "bf16.gguf"
    run(*FEWBITS, "quantize", options.model, "-f", "bf16", "-o", path)
    return path


def quantized(source: str | Path, rungs: Sequence[str], options: Namespace) -> dict[str, Any]:
    """Run one command. Return its processor seconds, and each file's figures by the command that makes it alone."""
    flags = [flag for rung in rungs for flag in flags_of(rung)]
    flags += ["--text", options.calibration, "--eval-text", options.evaluation, "--effort", options.effort]
    flags += ["--samples", options.samples, "--seq-len", options.seq_len]
    files = {}
    # In a new folder there is no kept work to go on from.
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "ladder" if len(rungs) > 1 else "alone.gguf")
        done = run(*FEWBITS, "quantize", source, *flags, "-o", output)
        for path in Path(folder).rglob("*.gguf"):
            if "imatrix" in path.name or "mmproj" in path.name:
                continue
            fields = gguf.GGUFReader(path).fields
            recipe = fields["fewbits.recipe"].contents()
            files[recipe] = {"bytes": path.stat().st_size, "kl": fields["fewbits.kl"].contents()}
    return {"seconds": done.processor_seconds, "files": files}


def compare(options: Namespace, work: Path) -> None:
    table = Table("gguf-ladder", options)
    source = source_of(options, work)
    rungs = options.rung or RUNGS

    def measure(some: Sequence[str]) -> dict[str, Any]:
        return table.measure("+".join(some), quantized, source, some, options)

    # The ladder takes longest, so it starts first.
    with ThreadPoolExecutor(options.jobs) as pool:
        ladder, *singles = pool.map(measure, [rungs, *([rung] for rung in rungs)])

    rows = []
    for rung, single in zip(rungs, singles, strict=True):
        [(recipe, alone)] = single["files"].items()
        in_ladder = ladder["files"][recipe]
        kls = f"{alone['kl']:.4g}", f"{in_ladder['kl']:.4g}"
        rows.append([rung, f"{alone['bytes'] / 1e6:.0f}", *kls, f"{single['seconds']:.0f}", "", ""])
    apart = sum(single["seconds"] for single in singles)
    rows.append(["all", "", "", "", f"{apart:.0f}", f"{ladder['seconds']:.0f}", f"{ladder['seconds'] / apart:.2f}"])
    table.finish(["rung", "MB", "KL alone", "in the ladder", "processor seconds alone", "the ladder's", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", default=SMOLLM, help="a hub id, a folder or a GGUF")
    parser.add_argument("--route", choices=("folder", "gguf"), default="folder", help="gguf first converts a folder")
    parser.add_argument("--rung", action="append", help=f"a size or a name; by default {', '.join(RUNGS)}")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--effort", choices=("fast", "default", "max"), default="default")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs, of one thread each, go on at once")
    options = parse_options(parser)
    if options.rung and len(options.rung) < 2:
        parser.error("a ladder needs at least two rungs")
    use_threads(1)
    with tempfile.TemporaryDirectory() as work:
        compare(options, Path(work))

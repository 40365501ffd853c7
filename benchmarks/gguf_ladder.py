"""A ladder against a run for each of its rungs: time and KL. See docs/performance.md."""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

# gguf.py would hide the gguf package, so the package goes first.
HERE = Path(__file__).resolve().parent
sys.path[:] = [*(each for each in sys.path if Path(each).resolve() != HERE), str(HERE)]

import gguf  # noqa: E402

from gguf_models import FEWBITS, GRANITE  # noqa: E402
from timing import against, print_machine, print_table, run  # noqa: E402

RUNGS = ("125MB", "144MB", "181MB", "237MB", "Q4_K_S")


def flags_of(rung):
    return "--size" if rung[0].isdigit() else "-f", rung


def source_of(options):
    if options.route == "folder" or options.model.endswith(".gguf"):
        return options.model
    path = options.work / "bf16.gguf"
    if not path.exists():
        run(*FEWBITS, options.model, "-f", "bf16", "-o", path)
    return path


def timed(output, rungs, options):
    """Make the output, unless an earlier run has. Return the processor seconds that it took, and those on the clock."""
    record = output.with_name(f"{output.name}.seconds")
    if record.exists():
        return json.loads(record.read_text())

    # A run that went on from kept work would look faster than it is.
    for folder in (output, *output.parent.glob(f".{output.name}.fewbits-*")):
        shutil.rmtree(folder, ignore_errors=True)
    output.unlink(missing_ok=True)

    command = [*FEWBITS, source_of(options), *(flag for rung in rungs for flag in flags_of(rung))]
    command += ["--text", options.calibration, "--eval-text", options.evaluation, "--effort", options.effort]
    command += ["--samples", options.samples, "--seq-len", options.seq_len, "-o", output]
    before = processor_seconds()
    _, on_the_clock = run(*command)
    seconds = [processor_seconds() - before, on_the_clock]
    record.write_text(json.dumps(seconds))
    print(f"{output.name}: {seconds[0]:.0f} processor seconds, and {on_the_clock:.0f} on the clock", flush=True)
    return seconds


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def is_companion(path):
    return "imatrix" in path.name or "mmproj" in path.name


def measured(path):
    """Return the command that makes this file alone, and its KL on the evaluation text."""
    fields = gguf.GGUFReader(path).fields
    return fields["fewbits.recipe"].contents(), fields["fewbits.kl"].contents()


def compare(options):
    rungs = options.rung or RUNGS
    folder = options.work / f"{options.route}-{options.effort}-{options.samples}x{options.seq_len}"
    folder.mkdir(exist_ok=True)
    ladder = folder / "+".join(rungs)
    together = timed(ladder, rungs, options)
    kl_by_recipe = dict(measured(path) for path in ladder.glob("*.gguf") if not is_companion(path))

    apart = []
    rows = []
    for rung in rungs:
        path = folder / f"{rung}.gguf"
        apart.append(timed(path, [rung], options))
        recipe, alone = measured(path)
        in_ladder = kl_by_recipe[recipe]
        gap = 100 * abs(in_ladder / alone - 1)
        figures = f"{alone:.4g}", f"{in_ladder:.4g}", f"{gap:.1f}", against(gap, at_most=3)
        rows.append([rung, f"{path.stat().st_size / 1e6:.0f}", *figures])
    print_table(["rung", "MB", "KL alone", "in the ladder", "per cent apart", "target"], rows)

    rows = []
    for kind, ours, each in zip(("processor", "clock"), together, zip(*apart, strict=True), strict=True):
        ratio = ours / sum(each)
        rows.append([kind, f"{sum(each):.0f}", f"{ours:.0f}", f"{ratio:.2f}", against(ratio, at_most=0.65)])
    print_table(["seconds", f"{len(rungs)} runs", "the ladder", "ratio", "target"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=os.path.abspath, help="a text file")
    parser.add_argument("evaluation", type=os.path.abspath, help="another, to score on")
    parser.add_argument("--model", default=GRANITE, help="a hub id, a folder or a GGUF")
    parser.add_argument("--route", choices=("folder", "gguf"), default="folder", help="gguf first converts a folder")
    parser.add_argument("--rung", action="append", help=f"a size or a name; by default {', '.join(RUNGS)}")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--effort", choices=("fast", "default", "max"), default="default")
    parser.add_argument("--work", type=Path, help="a folder that keeps the files, so that a later run goes on")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        options.work = (options.work or Path(temporary)) / Path(options.model).name
        options.work.mkdir(parents=True, exist_ok=True)
        compare(options)

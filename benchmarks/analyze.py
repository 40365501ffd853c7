"""Whole processes: `fewbits analyze` against a torchao script, `--help`, and the first use of a scheme."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fewbits
from timing import against, best_times, print_machine, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_USE = """
import sys, time, numpy, fewbits
start = time.perf_counter()
fewbits.quantize(numpy.ones(32, "f4"), sys.argv[1])
print(time.perf_counter() - start)
"""


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def main_job(folder):
    report, theirs = folder / "report.json", {}
    schemes = ["-f", "mxfp4", "-f", "mxfp4:scale=search", "-f", "nvfp4"]
    times = best_times(
        {
            "fewbits": lambda: python("-m", "fewbits", "analyze", MODEL, *schemes, "-o", report),
            "torchao": lambda: theirs.update(json.loads(python(Path(__file__).with_name("torchao_sqnr.py"), MODEL))),
        },
        rounds=5,
    )
    rows = [row for row in json.loads(report.read_text())["rows"] if row["scheme"] in theirs[row["name"]]]
    gap = max(abs(row["sqnr"] - theirs[row["name"]][row["scheme"]]) for row in rows)
    print(f"The {len(rows)} SQNRs that both compute differ by at most {gap:.4f} dB.")
    ratio = times["torchao"] / times["fewbits"]
    return [
        ["torchao script, two schemes", f"{times['torchao']:.2f}", ""],
        ["`fewbits analyze`, three schemes", f"{times['fewbits']:.2f} ({ratio:.1f}x)", against(ratio, at_least=10)],
    ]


def start_up(folder):
    seconds = best_times({"help": lambda: python("-m", "fewbits", "--help")})["help"]
    rows = [["`fewbits --help`", f"{seconds:.2f}", against(seconds, at_most=0.3)]]
    for scheme in ("mxfp4", "nvfp4:scale=search,rounding=stochastic"):
        cache = tempfile.mkdtemp(dir=folder)
        cold, warm = (float(python("-c", FIRST_USE, scheme, FEWBITS_CACHE_DIR=cache)) for _ in range(2))
        rows.append([f"first use of {scheme}, empty cache", f"{cold:.2f}", against(cold, at_most=5)])
        rows.append(["the same in a later process", f"{warm:.2f}", ""])
    return rows


if __name__ == "__main__":
    print_machine()
    # As pip does for an installed package, and has done for the peer.
    compileall.compile_dir(Path(fewbits.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        print_table(["work", "seconds", "target"], main_job(Path(name)) + start_up(Path(name)))

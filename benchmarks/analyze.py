"""Whole processes: `fewbits analyze` against a torchao script, `--help`, and the first use of a scheme."""

import json
import sys
import tempfile
from pathlib import Path

from figures import Table
from models import SMOLLM
from peers import current_sources
from timing import FEWBITS, best_times, run, use_threads

FIRST_USE = """
import sys, time, numpy, fewbits
start = time.perf_counter()
fewbits.quantize(numpy.ones(32, "f4"), sys.argv[1])
print(time.perf_counter() - start)
"""


def against_torchao() -> list[list[str]]:
    their_sqnrs = {}

    def torchao() -> None:
        done = run(sys.executable, Path(__file__).with_name("torchao_sqnr.py"), SMOLLM)
        their_sqnrs.update(json.loads(done.output))

    schemes = "-f", "mxfp4", "-f", "mxfp4:scale=search", "-f", "nvfp4"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        cases = {"fewbits": lambda: run(*FEWBITS, "analyze", SMOLLM, *schemes, "-o", report), "torchao": torchao}
        times = best_times(cases, rounds=5)
        our_rows = json.loads(report.read_text())["rows"]
    shared = [row for row in our_rows if row["scheme"] in their_sqnrs[row["name"]]]
    gap = max(abs(row["sqnr"] - their_sqnrs[row["name"]][row["scheme"]]) for row in shared)
    ratio = times["torchao"] / times["fewbits"]
    return [
        ["torchao script, two schemes", f"{times['torchao']:.2f} s"],
        ["`fewbits analyze`, three schemes", f"{times['fewbits']:.2f} s ({ratio:.1f}x)"],
        ["the largest difference between their SQNRs", f"{gap:.3f} dB"],
    ]


def start_up() -> list[list[str]]:
    seconds = best_times({"help": lambda: run(*FEWBITS, "--help")})["help"]
    rows = [["`fewbits --help`", f"{seconds:.2f} s"]]
    for scheme in ("mxfp4", "nvfp4:scale=search,rounding=stochastic"):
        with tempfile.TemporaryDirectory() as cache:
            for label in (f"first use of {scheme}, empty cache", "the same in a later process"):
                done = run(sys.executable, "-c", FIRST_USE, scheme, FEWBITS_CACHE_DIR=cache)
                rows.append([label, f"{float(done.output):.2f} s"])
    return rows


if __name__ == "__main__":
    use_threads(2)
    current_sources()  # The peer has its bytecode too.
    table = Table("commands")
    rows = table.measure("analyze", against_torchao) + table.measure("start-up", start_up)
    table.finish(["work", "result"], rows)

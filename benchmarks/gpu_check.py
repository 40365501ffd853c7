"""Compares every GPU kernel, and each command on a tiny model, with the CPU, then times the kernels: `make gpu-check`.

Without a GPU it rehearses in Triton's interpreter. The results are saved after each step, and each worker is a process
of its own, so that neither a fault on the device nor a hang loses the rest.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import torch

import fewbits
from gpu_cases import CASES, ROW
from timing import best_times

LARGE = "offsets past 2^31"
TINY_LLAMA = Path(__file__).parents[1] / "examples" / "tiny-llama"


def on(device, call):
    """`call(device)`, in Triton unless the device is None."""
    os.environ["FEWBITS_BACKEND"] = "cpu" if device is None else "triton" if device == "cpu" else ""
    return call(device or "cpu")


def tensors_in(result):
    if not isinstance(result, fewbits.Quantized):
        return [result]
    return [part for part in (result.codes, result.scales, result.zero_points, result.tensor_scale) if part is not None]


def check(name, device):
    case, rows = CASES[name], 4 if device == "cpu" else 259

    def run(seed, where):
        random = torch.Generator().manual_seed(seed)
        x, y = torch.randn(2, rows, ROW, generator=random) * 2.0 ** torch.randint(-9, 9, (rows, 1), generator=random)
        return [part.cpu() for part in tensors_in(case.ours(*case.prepare(x.to(where), y.to(where))))]

    # The second call takes the path that repeats the first one's launches.
    for seed in (0, 1):
        for found, expected in zip(on(device, partial(run, seed)), on(None, partial(run, seed)), strict=True):
            if not case.tolerance:
                found, expected = (each.reshape(-1).view(torch.uint8) for each in (found, expected))
            torch.testing.assert_close(found, expected, rtol=case.tolerance, atol=0)
    return {"check": "agrees"}


def check_large(device):
    x = torch.zeros(2**31 + ROW, dtype=torch.bfloat16, device=device)
    x[-ROW:] = torch.randn(ROW, device=device)
    expected = fewbits.quantize(x[-ROW:].cpu(), "mxfp4").codes
    torch.testing.assert_close(fewbits.quantize(x, "mxfp4").codes[-len(expected) :].cpu(), expected)
    return {"check": "agrees"}


def calibrated_folder(work, **options):
    return fewbits.export(TINY_LLAMA, "nvfp4", work / "out", target="compressed-tensors", **options).kl


def calibrated_gguf(work, **options):
    """The model runs on the device, and ggml's types are rounded on the CPU."""
    return fewbits.export(TINY_LLAMA, "q4_0", work / "out.gguf", **options).kl


def calibrated_in_llama_cpp(work, **options):
    """Only the solver is on the device, in llama.cpp's process."""
    source = fewbits.export(TINY_LLAMA, "bf16", work / "source.gguf").path
    return fewbits.export(source, "mxfp4", work / "out.gguf", **options).kl


def analyzed(work, **options):
    report = fewbits.analyze(TINY_LLAMA, ["nvfp4", "q4_0"], **options)
    return sum(row.get("kl") or 0 for row in report.rows)


def compared(work, **options):
    quantized = fewbits.export(TINY_LLAMA, "nvfp4", work / "out", target="compressed-tensors").path
    return fewbits.diff(TINY_LLAMA, quantized, **options).kl


#: Each command gives a KL, which may differ from the CPU's by this factor. Torch's arithmetic differs between devices,
#: so calibration's codes may.
COMMANDS = {
    "command: quantize to a folder": (calibrated_folder, 1.4),
    "command: quantize to a GGUF": (calibrated_gguf, 1.4),
    "command: analyze": (analyzed, 1.05),
    "command: diff": (compared, 1.01),
}
if find_spec("llama_cpp"):
    COMMANDS["command: quantize from a GGUF"] = (calibrated_in_llama_cpp, 1.4)


def check_command(name, device):
    command, factor = COMMANDS[name]
    options = {"samples": 8, "seq_len": 64}
    if device == "cpu":  # The interpreter is slow.
        options["include"] = "*.0.attn_output*" if command is calibrated_in_llama_cpp else "*.0.self_attn.o_proj*"
        if command not in (analyzed, compared):
            options["effort"] = "fast"

    def kl(where):
        with tempfile.TemporaryDirectory() as work:
            text = Path(work, "text.txt")
            text.write_text(topics["specialnames"], encoding="utf-8")
            return command(Path(work), text=text, device=where, **options)

    found, expected = on(device, kl), on(None, kl)
    assert 1 / factor < found / expected < factor, f"the KL is {found:.4g}, and {expected:.4g} on the CPU"
    return {"check": f"agrees: KL {found:.3g}, and {expected:.3g} on the CPU"}


def timed(name, device):
    case, (rows, calls, rounds) = CASES[name], (1, 1, 1) if device == "cpu" else (1 << 15, 10, 5)
    x, y = torch.randn(2, rows, ROW, device=device)
    operands = case.prepare(x, y)
    moved = case.ours(*operands).nbytes + case.reads_operands * sum(each.nbytes for each in operands)

    def batch(call):
        for _ in range(calls):
            call()
        getattr(torch, device.partition(":")[0]).synchronize()

    work = {"ours": partial(case.ours, *operands), "copy": partial(torch.empty_like(x).copy_, x)}
    work |= {"torch": partial(case.torchs, *operands)} if case.torchs else {}
    seconds = {
        key: time / calls for key, time in best_times({k: partial(batch, w) for k, w in work.items()}, rounds).items()
    }
    found = {
        "microseconds": seconds["ours"] * 1e6,
        "of_copy": moved / seconds["ours"] / (2 * x.nbytes / seconds["copy"]),
    }
    return found | ({"times_torch": seconds["torch"] / seconds["ours"]} if case.torchs else {})


def serve(device):
    """A worker: answers each line of JSON with another."""
    answers, sys.stdout = sys.stdout, sys.stderr
    for step, name in map(json.loads, sys.stdin):
        try:
            if step == "time":
                found = on(device, partial(timed, name))
            elif name in COMMANDS:
                found = check_command(name, device)
            elif name == LARGE:
                found = check_large(device)
            else:
                found = check(name, device)
        except Exception as error:
            found = {"error": f"{step}: {type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        print(json.dumps(found), file=answers, flush=True)


class Results:
    def __init__(self, names, machine, folder):
        self.rows, self.machine, self.folder = {name: {} for name in names}, machine, folder
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, name, found):
        with self._lock:
            self.rows[name] |= found
            (self.folder / "gpu-check.json").write_text(json.dumps(self.machine | {"results": self.rows}, indent=1))
            (self.folder / "gpu-check.md").write_text(self.table(), encoding="utf-8")
            print(f"{name}: {found.get('error') or found.get('check') or 'timed'}", file=sys.stderr, flush=True)

    def table(self):
        headings = ["work", "against the CPU", "microseconds", "share of a copy's bandwidth", "times as fast as torch"]
        lines = [headings, ["---"] * len(headings)]
        for name, row in self.rows.items():
            verdict = f"FAILED, {row['error'].splitlines()[0][:100]}" if "error" in row else row.get("check", "not run")
            cells = [f"{row[key]:.2f}" if key in row else "" for key in ("microseconds", "of_copy", "times_torch")]
            lines.append([name, verdict.replace("|", "/"), *cells])
        heading = ", ".join(f"{key} {value}" for key, value in self.machine.items())
        return "\n".join([heading, "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def work_through(steps, results, device, deadline):
    """Gives a worker one step after another. A failed step may have spoiled the device, so it ends its worker."""
    while steps and time.monotonic() < deadline:
        command = sys.executable, __file__, "--serve", "--device", device
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
            (alarm := threading.Timer(deadline - time.monotonic(), worker.kill)).start()
            found = {}
            with suppress(IndexError):
                while "error" not in found:
                    print(json.dumps(step := steps.popleft()), file=worker.stdin, flush=True)
                    found = json.loads(worker.stdout.readline() or '{"error": "it crashed, or the time ran out"}')
                    results.add(step[1], found)
            alarm.cancel()


def main(options):
    device, start = options.device, time.monotonic()
    label = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    if device == "cpu":
        os.environ["TRITON_INTERPRET"], label = (
            "1",
            "none: a rehearsal in Triton's interpreter, whose times mean nothing",
        )
    names = [name for name in (*COMMANDS, *CASES, *[LARGE] * device.startswith("cuda")) if options.only in name]
    versions = {"fewbits": fewbits.__version__, "torch": torch.__version__}
    versions |= {"triton": import_module("triton").__version__} if device != "mps" else {}
    results = Results(names, {"device": label, **versions}, options.out)
    # Compiling takes most of the time, so several workers share the checks. They leave the kernels in the caches.
    checks, workers = deque(("check", name) for name in names), min(8, os.cpu_count())
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda _: work_through(checks, results, device, start + 0.75 * options.seconds), range(workers)))
    agreed = [name for name, row in results.rows.items() if "check" in row]
    work_through(deque(("time", name) for name in agreed if name in CASES), results, device, start + options.seconds)
    print(f"{results.table()}\nSaved in {options.out}, after {time.monotonic() - start:.0f} seconds.")
    return any("error" in row or not row for row in results.rows.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="the folder for the results")
    parser.add_argument("--only", default="", help="a part of the names of the steps to run")
    parser.add_argument("--seconds", type=float, default=450, help="after which what is left is given up")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.exit(serve(options.device) if options.serve else main(options))

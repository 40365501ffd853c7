"""Time and peak memory of whole commands on generated bfloat16 checkpoints of 1 and 10 GB. It needs 15 GB of disk."""

import json
import os
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import fewbits
from figures import Table
from timing import FEWBITS_WITH_PEAK, best_times, run, use_threads

WEIGHT = fewbits.random.Generator(0).normal(0, 0.02, (6104, 4096), dtype=ml_dtypes.bfloat16)


def generate(folder, tensors, copies):
    """Each tensor is some copies of `WEIGHT`, which has 50 MB."""
    size, shape = WEIGHT.nbytes * copies, [len(WEIGHT) * copies, WEIGHT.shape[1]]
    entries = {
        f"layers.{n}.fc.weight": {"dtype": "BF16", "shape": shape, "data_offsets": [n * size, (n + 1) * size]}
        for n in range(tensors)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in range(tensors * copies):
            file.write(WEIGHT.view(np.uint8))
        os.fsync(file.fileno())
    return folder


def commands(tensors, copies):
    """Return the seconds and the peak MB of each command."""
    found = {}
    with tempfile.TemporaryDirectory() as work:
        source = generate(Path(work, "source"), tensors, copies)
        out = Path(work, "out")
        flags = {"analyze": ("-f", "mxfp4"), "quantize": ("-f", "mxfp4:scale=floor", "-o", out), "diff": (out,)}
        for command in flags:
            done = run(*FEWBITS_WITH_PEAK, command, source, *flags[command])
            found[command] = done.seconds, done.peak_megabytes
    return found


def memory():
    table = Table("large-checkpoints")
    commands(20, 1)  # This may compile kernels.
    small = table.measure("20 tensors", commands, 20, 1)
    rows = []
    for what, tensors, copies in (("200 tensors", 200, 1), ("2 tensors of 2.5G values", 2, 100)):
        for command, (seconds, peak) in table.measure(what, commands, tensors, copies).items():
            small_seconds, small_peak = small[command]
            cells = f"{small_seconds:.1f}, {seconds:.1f}", f"{small_peak:.0f}, {peak:.0f}", f"{peak / small_peak:.2f}"
            rows.append([f"`{command}`, {what}", *cells])
    table.finish(["at 1 GB and 10 GB", "seconds", "peak MB", "ratio of peaks"], rows)


def rates(work):
    source = generate(work / "source", 200, 1)
    path = source / "model.safetensors"
    room = bytearray(1 << 20)
    in_memory = np.tile(WEIGHT, (20, 1))

    def read():
        with path.open("rb", buffering=0) as file:
            while file.readinto(room):
                pass

    cases = {
        "reading the file, one thread": read,
        "`measure` in memory": lambda: [fewbits.measure(in_memory, "mxfp4") for _ in range(10)],
        "`analyze`": lambda: fewbits.analyze(source, "mxfp4"),
    }
    times = best_times(cases, rounds=3)
    gigabytes = path.stat().st_size / 1e9
    rows = [[name, f"{gigabytes / seconds:.1f}", ""] for name, seconds in times.items()]
    rows[-1][-1] = f"{times['reading the file, one thread'] / times['`analyze`']:.2f}"
    Table("reading-rate").finish(["10 GB from a warm cache", "GB/s", "share of reading's rate"], rows)


if __name__ == "__main__":
    use_threads(2)
    memory()
    with tempfile.TemporaryDirectory() as work:
        rates(Path(work))

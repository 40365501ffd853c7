"""Time and peak memory of whole commands on generated bfloat16 checkpoints of 1 and 10 GB. It needs 15 GB of disk."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import fewbits
from timing import against, best_times, print_machine, print_table

WEIGHT = fewbits.random.Generator(0).normal(0, 0.02, (6104, 4096), dtype=ml_dtypes.bfloat16)
PEAK = "from fewbits._cli import run; import sys; assert not run(sys.argv[1:]); print(open('/proc/self/status').read())"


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


def command(*arguments):
    """Seconds, and the peak of resident memory in MB, mapped pages included."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", PEAK, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return time.perf_counter() - start, int(done.stdout.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def commands(source):
    out = source.with_name("out")
    figures = {
        "analyze": command("analyze", source, "-f", "mxfp4"),
        "quantize": command("quantize", source, "-f", "mxfp4:scale=floor", "-o", out),
        "diff": command("diff", source, out),
    }
    shutil.rmtree(out)
    return figures


def rates(source):
    def read():
        with path.open("rb", buffering=0) as file:
            while file.readinto(room):
                pass

    path, room, in_memory = source / "model.safetensors", bytearray(1 << 20), np.tile(WEIGHT, (20, 1))
    cases = {
        "reading the file, one thread": read,
        "`measure` in memory": lambda: [fewbits.measure(in_memory, "mxfp4") for _ in range(10)],
        "`analyze`": lambda: fewbits.analyze(source, "mxfp4"),
    }
    times = best_times(cases, rounds=3)
    share = times["reading the file, one thread"] / times["`analyze`"]
    rows = [[name, f"{path.stat().st_size / seconds / 1e9:.1f}", "", ""] for name, seconds in times.items()]
    rows[-1][2:] = f"{share:.2f}", against(share, at_least=0.75)
    print_table(["10 GB from a warm cache", "GB/s", "share of reading's rate", "target"], rows)


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        small, rows = generate(Path(name, "small"), 20, 1), []
        commands(small)  # Compiles the kernels.
        before = commands(small)
        for what, tensors, copies in (("200 tensors", 200, 1), ("2 tensors of 2.5G values", 2, 100)):
            large = generate(Path(name, "large"), tensors, copies)
            for work, (seconds, peak) in commands(large).items():
                ratio, cells = (
                    peak / before[work][1],
                    (f"{before[work][0]:.1f}, {seconds:.1f}", f"{before[work][1]:.0f}, {peak:.0f}"),
                )
                rows.append([f"`{work}`, {what}", *cells, f"{ratio:.2f}", against(ratio, at_most=1.3)])
            if copies == 1:
                rates(large)
            shutil.rmtree(large)
        print_table(["at 1 GB and 10 GB", "seconds", "peak MB", "ratio", "target"], rows)

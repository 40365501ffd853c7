"""Large tensors, bounded memory, other workers, and exports that are cut off."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from distributed import LocalCluster
from safetensors.numpy import save_file

import fewbits
from fewbits import analyze, diff, export
from fewbits._cli import run
from tests.support import TINY_LLAMA, gaussian, output_of, run_python
from tests.support.language_models import CT

SCHEMES = ["mxfp4:rounding=stochastic", "nvfp4", "uint8:scale=search", "int8:block=row", "int4:block=48"]


@pytest.mark.parametrize(
    ("shape", "axis"), [((301, 100), 1), ((301, 100), 0), ((2, 9600), 1), ((5, 70, 40), 1), ((3, 40, 96), 2)]
)
def test_slabs_give_the_figures_of_the_whole(tmp_path, monkeypatch, shape, axis):
    monkeypatch.setattr("fewbits._analysis.weights._SLAB", 2000)
    weight = gaussian(*shape) * np.linspace(1, 9, shape[0], dtype="f4").reshape(-1, *[1] * (len(shape) - 1))
    np.save(tmp_path / "w.npy", weight)
    for scheme in SCHEMES:
        in_slabs, whole = (analyze(source, scheme, axis=axis).rows[0] for source in (tmp_path / "w.npy", {"w": weight}))
        assert in_slabs == {k: pytest.approx(v, rel=1e-12) if type(v) is float else v for k, v in whole.items()}


@pytest.mark.slow
def test_a_tensor_of_more_than_two_to_the_31_values(tmp_path):
    """All but its last rows are a hole in the file."""
    rows, tail = 2**17 + 2, gaussian(2, 2**14, dtype=ml_dtypes.bfloat16)
    header = json.dumps({"w": {"dtype": "BF16", "shape": [rows, 2**14], "data_offsets": [0, rows << 15]}}).encode()
    with (tmp_path / "x.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((rows << 15) - tail.nbytes, os.SEEK_CUR)
        file.write(tail.tobytes())
    (row,) = analyze(tmp_path / "x.safetensors", "mxfp4").rows
    assert (row["count"], row["sqnr"]) == (2**31 + 2**15, pytest.approx(fewbits.measure(tail, "mxfp4").sqnr, abs=1e-9))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_times_the_size_takes_no_more_memory(tmp_path):
    def peaks(name, rows):
        (source := tmp_path / name).mkdir()
        save_file(
            {"fc.weight": np.tile(gaussian(64, 2048, dtype=np.float16), (rows // 64, 1))}, source / "model.safetensors"
        )
        out = str(tmp_path / f"{name}-out")
        commands = (
            ["analyze", str(source), "-f", "nvfp4"],
            ["quantize", str(source), "-f", "nvfp4", "--target", CT, "-o", out],
            ["diff", str(source), out],
        )
        program = "from fewbits._cli import run; assert not run({}); print(open('/proc/self/status').read())"
        outputs = (output_of(program.format(command), FEWBITS_NUM_THREADS=2) for command in commands)
        return np.array([int(output.partition("VmHWM:")[2].split()[0]) for output in outputs])

    peaks("compiles", 1024)
    assert (peaks("large", 81920) / peaks("small", 8192)).max() < 1.3


def results(folder, executor):
    folder.mkdir()
    analyze(TINY_LLAMA, SCHEMES[:2], executor=executor).save(folder / "analyze.json")
    export(TINY_LLAMA, SCHEMES[0], folder / "out", target=CT, executor=executor, shard_size=200_000)
    export(TINY_LLAMA, "nvfp4", folder / "out.gguf", target="gguf", executor=executor)
    rows = diff(TINY_LLAMA, folder / "out.gguf", executor=executor).rows
    return rows, {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.quick_cases("ThreadPoolExecutor")
@pytest.mark.parametrize(
    "make", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, multiprocessing.get_context("spawn"))]
)
def test_any_executor_gives_the_same_bytes(tmp_path, make):
    with make(2) as executor:
        assert results(tmp_path / "theirs", executor) == results(tmp_path / "local", None)


@pytest.mark.slow
def test_an_executor_writes_calibrated_weights_too(tmp_path, text):
    options = {"target": "gguf", "text": text, "effort": "fast", "samples": 2, "seq_len": 32}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        theirs = export(TINY_LLAMA, "nvfp4", tmp_path / "theirs", executor=executor, **options)
    assert theirs.path.read_bytes() == export(TINY_LLAMA, "nvfp4", tmp_path / "local", **options).path.read_bytes()


def test_tasks_carry_no_arrays():
    class Weighing(ProcessPoolExecutor):
        def submit(self, task):
            assert len(multiprocessing.reduction.ForkingPickler.dumps(task)) < 1000
            return threads.submit(task)

    with ThreadPoolExecutor(1) as threads, Weighing(1) as executor:
        assert analyze(TINY_LLAMA, "mxfp4", executor=executor).rows
        with pytest.raises(ValueError, match="paths, not arrays"):
            analyze({"w": gaussian(2, 32)}, executor=executor)


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker(tmp_path, monkeypatch):
    on_loopback = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **on_loopback) as cluster,
        cluster.get_client() as client,
    ):
        killed, arrived = [], threading.Event()

        def kill_one(done, total):
            """As the first result of the second stage, which writes, comes in."""
            killed.extend([None] * (done == 0))
            if len(killed) == 2 and done and not arrived.is_set():
                os.kill(victim, signal.SIGKILL)
                arrived.set()

        victim = min(client.run(os.getpid).values())
        export(
            TINY_LLAMA, "nvfp4", tmp_path / "theirs", target="gguf", executor=client.get_executor(), progress=kill_one
        )
        export(TINY_LLAMA, "nvfp4", tmp_path / "local", target="gguf")
        assert arrived.is_set() and (tmp_path / "theirs").read_bytes() == (tmp_path / "local").read_bytes()

        monkeypatch.chdir(TINY_LLAMA.parent)
        for name, flags in (("theirs", ["--scheduler", cluster.scheduler_address]), ("local", [])):
            assert run(["analyze", "tiny-llama", "-f", SCHEMES[0], *flags, "-o", f"{tmp_path / name}.json"]) == 0
            assert run(["diff", "tiny-llama", str(tmp_path / "local"), *flags, "-o", f"{tmp_path / name}.csv"]) == 0
        for suffix in ("json", "csv"):
            assert (tmp_path / f"theirs.{suffix}").read_bytes() == (tmp_path / f"local.{suffix}").read_bytes()


CUT_OFF = """
import os, resource, signal, sys
from fewbits._cli import main
from fewbits._targets import contents

def verify(*arguments):
    {fault}

contents.verify = verify
{limit}
main()
"""


@pytest.mark.each_value
@pytest.mark.parametrize("target", [CT, "gguf"])
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", 130),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143),
        ("os.kill(os.getpid(), signal.SIGHUP)", 129),
        ("os.kill(os.getpid(), signal.SIGKILL)", -9),
        ("raise OSError(28, 'No space left on device')", 2),
        ("size limit", 2),
    ],
)
def test_an_export_that_is_cut_off_loses_nothing(tmp_path, target, fault, status):
    earlier = export(TINY_LLAMA, "mxfp4", tmp_path / "earlier", target="gguf").path.read_bytes()
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))" * (fault == "size limit")
    program = CUT_OFF.format(fault="pass" if limit else fault, limit=limit)
    done = run_python("-c", program, "quantize", TINY_LLAMA, "-f", "mxfp4", "--target", target, "-o", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (status, status == 2) and (
        status != 2 or "nothing was written" in done.stderr
    )
    left = [path for path in tmp_path.iterdir() if path.name != "earlier"]
    assert (tmp_path / "earlier").read_bytes() == earlier and len(left) == (status == -9)
    for path in left:
        assert path.name.endswith(".partial") and not list(path.rglob("config.json"))
        assert not any(file.is_file() and file.read_bytes().startswith(b"GGUF") for file in path.rglob("*"))
    notes = export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=target).notes
    assert ("An earlier run was killed" in " ".join(notes)) == (status == -9) and not list(tmp_path.glob(".*"))


def test_a_disk_without_room_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(OSError, match="needs 329 kB, and the disk has 1 kB free"):
        export(TINY_LLAMA, "mxfp4", tmp_path / "out", target=CT)

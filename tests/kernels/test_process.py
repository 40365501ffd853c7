"""Living in someone else's process: threads, forks, imports, the cache, and other processors."""

import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fewbits
from fewbits._kernels.cpu import loops, pool, processor
from tests.support import ROOT, block, gaussian, output_of, run_python

QUANTIZE = """
import sys, numpy as np, fewbits
print(fewbits.fake_quantize(np.float32([7, 1]), "mxfp4").tolist(), "numba" in sys.modules)
"""
COMPILED, LOADED = "[6.0, 1.0] True", "[6.0, 1.0] False"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


def test_a_forked_child_gets_threads_of_its_own():
    program = """
import multiprocessing, threading, numpy as np, fewbits
x = np.random.default_rng(0).standard_normal(1 << 22, dtype=np.float32)
def job(_=None):
    return fewbits.measure(x, "mxfp4"), any(thread.name.startswith("fewbits") for thread in threading.enumerate())
expected = job()
with multiprocessing.get_context("fork").Pool(2) as children:
    print(expected[1], children.map_async(job, range(4)).get(60) == [expected] * 4)
"""
    assert output_of(program, FEWBITS_NUM_THREADS=3) == "True True"


def test_concurrent_callers():
    fewbits.set_num_threads(3)
    arrays = [gaussian(1 << 19, seed=seed) for seed in range(4)]
    expected = [fewbits.measure(x, "mxfp4") for x in arrays]
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda x: fewbits.measure(x, "mxfp4"), arrays * 50)) == expected * 50


def test_a_failed_task_raises_in_the_caller_and_the_pool_goes_on():
    fewbits.set_num_threads(4)
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda n: 1 // (n - 500), range(1000))
    assert pool.run(lambda n: sum(pool.run(abs, range(n))), range(5)) == [0, 0, 1, 3, 6]


def test_a_call_while_the_interpreter_exits():
    program = """
import atexit, numpy
from fewbits import measure
atexit.register(lambda: print(measure(numpy.ones(1 << 20), "mx4").exact))
"""
    assert output_of(program, FEWBITS_NUM_THREADS=2) == "True"


def test_the_number_of_threads(monkeypatch):
    monkeypatch.setenv("FEWBITS_NUM_THREADS", " 7 ")
    assert pool.num_threads() == 7
    monkeypatch.setenv("FEWBITS_NUM_THREADS", "many")
    with pytest.raises(ValueError, match=r"FEWBITS_NUM_THREADS .* 'many'"):
        pool.num_threads()
    before = torch.get_num_threads()
    fewbits.set_num_threads(before + 1)
    fewbits.quantize(gaussian(1 << 21), "mxfp4")
    assert (pool.num_threads(), torch.get_num_threads()) == (before + 1, before)


@on_x86
def test_the_callers_flushing_of_subnormals_is_neither_obeyed_nor_disturbed():
    x = block(2.0**-126, 2.0**-127)
    torch.set_flush_denormal(True)
    try:
        result, still_flushes = fewbits.fake_quantize(x, "mxfp4"), (x * 1)[1].tobytes() == bytes(4)
    finally:
        torch.set_flush_denormal(False)
    assert still_flushes and result.tobytes() == x.tobytes()


def test_importing_and_help_load_nothing_heavy():
    program = """
import sys, fewbits
from fewbits._cli import run
try:
    run(["analyze", "--help"])
finally:
    print({"numba", "llvmlite", "torch", "numpy"} & set(sys.modules))
"""
    assert output_of(program).endswith("set()")


def test_dense_strided_and_read_only_arrays_share_a_kernel():
    x = gaussian(64, 64)
    fewbits.quantize(x, "mxfp4")
    before = len(loops.quantize)
    for view in (x.T, x[:, 1:], np.broadcast_to(x, x.shape)):
        fewbits.quantize(view, "mxfp4:scale=ceil")
    assert len(loops.quantize) == before


def test_the_cache_serves_later_processes_and_heals(tmp_path):
    assert [output_of(QUANTIZE, FEWBITS_CACHE_DIR=tmp_path) for _ in range(2)] == [COMPILED, LOADED]
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert [output_of(QUANTIZE, FEWBITS_CACHE_DIR=tmp_path) for _ in range(2)] == [COMPILED, LOADED]


@pytest.mark.slow
def test_the_cache_sees_an_edit_to_a_helper_in_another_file(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    environment = {"PYTHONPATH": tmp_path / "src", "FEWBITS_CACHE_DIR": tmp_path / "cache"}
    assert output_of(QUANTIZE, **environment) == COMPILED
    helper = tmp_path / "src/fewbits/_kernels/arithmetic/floats.py"
    helper.write_text(helper.read_text() + "\n\ndef saturate(dtype, values):\n    return values * 2\n")
    assert output_of(QUANTIZE, **environment) == "[12.0, 2.0] True"


def test_it_works_where_no_cache_can_be_written():
    assert output_of(QUANTIZE, FEWBITS_CACHE_DIR=f"{os.devnull}/cache") == COMPILED


@pytest.fixture(scope="module")
def own_fingerprint():
    return run_python(ROOT / "tests" / "programs" / "fingerprint.py").stdout.splitlines()[1:]


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("cpu", "features", "name"), [("generic", "", "SSE2"), ("haswell", "+avx,+avx2,+fma,+f16c", "AVX2")]
)
def test_other_processors_give_the_same_bits(cpu, features, name, own_fingerprint):
    if features and processor().instruction_set not in ("AVX2", "AVX-512"):
        pytest.skip("this processor cannot run AVX2")
    done = run_python(ROOT / "tests" / "programs" / "fingerprint.py", NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [name, *own_fingerprint]


@pytest.mark.slow
@on_x86
def test_avx512_compiles_to_whole_registers():
    program = """
from fewbits import Scheme
from fewbits._kernels.cpu import loops
from fewbits._kernels.arithmetic.recipe import recipe_for
print(all("zmm" in kernel.assembly(recipe_for(Scheme("nvfp4:scale=search"), "float16", 64).variant)
          for kernel in (loops.quantize, loops.measure)))
"""
    assert output_of(program, NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES="+avx,+avx512f,+f16c") == "True"

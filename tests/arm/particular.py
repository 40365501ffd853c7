"""What only an aarch64 process can test."""

import ctypes
import os
import runpy
import subprocess

import numpy as np

import fewbits
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, store
from tests.support import ROOT, block

FLUSH_TO_ZERO = 1 << 24


def test_the_callers_flushing_of_subnormals_is_neither_obeyed_nor_disturbed():
    libm, usual, x = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 2)(), block(2.0**-126, 2.0**-127)
    libm.fegetenv(usual)
    libm.fesetenv((ctypes.c_uint32 * 2)(usual[0] | FLUSH_TO_ZERO, usual[1]))
    try:
        result, still_flushes = fewbits.fake_quantize(x, "mxfp4"), (x * 1)[1].tobytes() == bytes(4)
    finally:
        libm.fesetenv(usual)
    assert still_flushes and result.tobytes() == x.tobytes()


def test_every_kind_of_kernel_gives_the_hosts_bits(capsys):
    program = str(ROOT / "tests" / "programs" / "fingerprint.py")
    on_host = subprocess.check_output([os.environ["HOST_PYTHON"], program], text=True).splitlines()
    runpy.run_path(program, run_name="__main__")
    assert capsys.readouterr().out.splitlines() == ["NEON", *on_host[1:]]


@inlined
def _double_at(dtype, values):
    store(values.of(dtype), 0, load(values.of(dtype), 0, 16) * 2)


@kernel
def double(dtype: str, values: Pointer):
    _double_at(dtype, values)


def test_numba_compiles_here_too():
    double["float32"](values := np.arange(16, dtype=np.float32))
    assert values.tolist() == list(range(0, 32, 2))

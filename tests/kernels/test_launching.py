"""The launch path that Triton's interpreter skips, against a stub of NVIDIA's driver."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests.support import ROOT, run_python


@pytest.mark.gpu_compile
@pytest.mark.skipif(not find_spec("triton") or sys.platform != "linux", reason="the stub needs Triton on Linux")
def test_kernels_compile_load_and_launch(tmp_path):
    done = run_python(ROOT / "tests" / "programs" / "launch_on_stub.py", TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    for name, (by_triton, direct, repeated) in found["routes"].items():
        launches, results = by_triton
        assert launches and all(on_stream for *_, on_stream, _ in launches), name
        assert all(isinstance(place, list) for place, *_ in results), name
        assert by_triton == direct == repeated, name
    assert found["repeated"] == dict.fromkeys(found["routes"], True) | {"a copy": False, "a filled tensor": False}
    assert found["compilations for a misaligned tensor"] == found["compilations for draws"] == 1
    assert found["threads compiling"] == [1, 1]

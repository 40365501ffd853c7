"""Stands in for conftest.py where an aarch64 Python runs under qemu, with no torch. `make test-arm` runs it."""

import os
import pickle
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import fewbits
from fewbits._kernels.cpu.simd.jit import Kernel

settings.register_profile(
    "arm", max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("arm")


@pytest.fixture
def backend():
    return fewbits


@pytest.fixture(scope="session", autouse=True)
def cross_compiled():
    """The package's own kernels come from the host's Python. Any that a test defines is compiled here."""
    command = os.environ["HOST_PYTHON"], Path(__file__).with_name("cross_compiler.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as compiler, pytest.MonkeyPatch.context() as patch:

        def machine_code(kernel, variant, compile_here=Kernel._machine_code):
            if not kernel.function.__module__.startswith("fewbits."):
                return compile_here(kernel, variant)
            pickle.dump((kernel.function.__module__, kernel.function.__name__, variant), compiler.stdin)
            compiler.stdin.flush()
            return pickle.load(compiler.stdout)

        patch.setattr(Kernel, "_machine_code", machine_code)
        yield

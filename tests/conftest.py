import gc
import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

# OpenMP reads this when torch or llama.cpp loads it. Its threads would spin on the cores that other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

from tests.support import ROOT  # noqa: E402
from tests.support.backends import GPU, with_backend  # noqa: E402

pytest_plugins = ["tests.support.slow_cases"]

# Compiled kernels are kept between runs, and apart from the user's own. Both caches are keyed on the kernels' source.
_CACHE = Path(os.environ.get("FEWBITS_TEST_CACHE") or ROOT / "build" / "test-cache").absolute()
os.environ["FEWBITS_CACHE_DIR"] = str(_CACHE / "kernels")
os.environ["TRITON_CACHE_DIR"] = str(_CACHE / "triton")

# Triton reads this when it is imported.
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# `make browser` keeps Playwright's Chromium inside its package.
os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", "0")

# No deadline: the first example of a test may compile a kernel.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.function_scoped_fixture]}
settings.register_profile("seeded", derandomize=True, max_examples=60, **_COMMON)
settings.register_profile("thorough", max_examples=1500, **_COMMON)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise every full garbage collection walks all of torch and transformers, which takes a third of a second.
    gc.freeze()


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("MX4_QUANT_ROUNDING_MODE", raising=False)
    monkeypatch.delenv("FEWBITS_BACKEND", raising=False)
    monkeypatch.delenv("FEWBITS_LLAMA_CPP", raising=False)
    monkeypatch.delenv("FEWBITS_NUM_THREADS", raising=False)
    monkeypatch.setattr("fewbits._kernels.cpu.pool._chosen_threads", None)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Python's language reference, on which the tiny Llama was trained."""
    path = tmp_path_factory.mktemp("text") / "reference.txt"
    path.write_text(topics["specialnames"], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def other_text(tmp_path_factory):
    """Another chapter of it, on which nothing is calibrated."""
    path = tmp_path_factory.mktemp("text") / "other.txt"
    path.write_text(topics["types"], encoding="utf-8")
    return path


@pytest.fixture(params=["cpu", "triton"])
def backend(request, monkeypatch):
    """Triton runs on a GPU if there is one, and otherwise in its interpreter."""
    yield from with_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "triton", "metal"])
def searcher(request, monkeypatch):
    yield from with_backend(request.param, monkeypatch)


@pytest.fixture
def triton(monkeypatch):
    yield from with_backend("triton", monkeypatch)

from pydoc_data.topics import topics

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

# No deadline: the first example of a test may compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("thorough", deadline=None, max_examples=1500, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("MX4_QUANT_ROUNDING_MODE", raising=False)
    monkeypatch.delenv("FEWBITS_NUM_THREADS", raising=False)
    monkeypatch.setattr("fewbits._kernels.cpu.pool._chosen_threads", None)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Python's language reference, on which the tiny Llama was trained."""
    path = tmp_path_factory.mktemp("text") / "reference.txt"
    path.write_text(topics["specialnames"], encoding="utf-8")
    return path

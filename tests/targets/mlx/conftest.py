import pytest

from tests.support.mlx_families import load_in_this_process


@pytest.fixture(autouse=True)
def mlx_lm(monkeypatch):
    pytest.importorskip("mlx.core")
    load_in_this_process(monkeypatch)

"""The way out that a refusal of a block names is one that works."""

import re

import pytest

from fewbits import export
from tests.support.families import save_family


def test_the_advice_for_tiles_names_activations_that_go_with_it(tmp_path):
    source = save_family(tmp_path / "source", "llama")
    with pytest.raises(ValueError, match="which fits") as refusal:
        export(source, "fp8_e4m3:block=128x128", tmp_path / "out", activations="fp8_e4m3:block=128")
    name = re.search(r"Use (\S+), which fits", str(refusal.value))[1]
    written = export(source, name, tmp_path / "out")
    assert written.serving.command and list(written.activations) == ["fp8_e4m3"]

"""An export's card names the runtime that will not load it, and claims none that was not tested."""

import re

import pytest

from fewbits import export
from tests.support import TINY_LLAMA
from tests.support.families import save_family


def runs_in(written):
    row = re.search(r"\| runs in \| `(.*)` \|", (written.path / "README.md").read_text())
    return row and row[1]


@pytest.mark.parametrize(("scheme", "row"), [("int4:block=16", "transformers, and not vLLM"), ("int4", None)])
def test_the_card_says_when_vllm_will_not_load_it(tmp_path, scheme, row):
    assert runs_in(export(TINY_LLAMA, scheme, tmp_path / "out")) == row


def test_the_card_does_not_promise_vllm_for_an_untested_family(tmp_path, monkeypatch):
    monkeypatch.setattr("fewbits._architectures.generic._TESTED_IN_VLLM", ())
    written = export(save_family(tmp_path / "source", "gemma4_text-experts"), "int8", tmp_path / "out")
    assert "not tested in vLLM" in written.serving.cautions[0]
    assert runs_in(written) == "not transformers; untested in vLLM, which it is for"

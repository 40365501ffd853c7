"""An adapter that was trained on the original fits an export, or the export says that it does not."""

import peft
import pytest
import torch

from fewbits import export
from tests.support import TINY_LLAMA
from tests.support.language_models import loaded, original, tokens_of
from tests.support.llama_cpp import fields_of, gap

QUICK = {"samples": 2, "seq_len": 64}


@torch.no_grad()
def logits_with_adapter(model, tokens):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*_proj", init_lora_weights=False)
    return peft.get_peft_model(model, settings)(tokens).logits


@pytest.mark.quick_cases("options0-*", "options3-*")
@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({}, True),
        ({"effort": "fast", "kv_cache": "fp8"}, True),
        ({"effort": "max"}, False),
        ({"effort": "fast", "activations": "int8"}, False),
    ],
)
def test_the_summary_and_the_card_say_whether_adapters_fit(tmp_path, text, options, fits):
    written = export(TINY_LLAMA, "int8", tmp_path / "out", text=text, **QUICK, **options)
    tokens = tokens_of(TINY_LLAMA, text)
    off = gap(*(logits_with_adapter(model, tokens) for model in (loaded(written.path), original(TINY_LLAMA))))
    assert (off < 0.05) == fits == written.adapters_fit, off
    assert ("adapters" not in str(written)) == fits
    assert ("do not fit" not in (written.path / "README.md").read_text()) == fits


@pytest.mark.slow
def test_a_gguf_says_so_too(tmp_path, text):
    for effort in ("default", "max"):
        path = export(TINY_LLAMA, "q8_0", tmp_path / f"{effort}.gguf", text=text, effort=effort, **QUICK).path
        assert ("fewbits.adapters" in fields_of(path)) == (effort == "max")

"""The toys that other tests rely on are, in llama.cpp, the models that transformers built."""

import shutil

import pytest
import torch
import transformers

from tests.support.converted_families import DECODERS, converted, folder_of
from tests.support.llama_cpp import gap, logits_in_llama_cpp


@pytest.mark.parametrize("name", DECODERS)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, name):
    path = shutil.copy(converted(name), tmp_path / "model.gguf")
    logits, tokens = logits_in_llama_cpp(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.float32)
    with torch.no_grad():
        expected = model(input_ids=tokens, use_cache=False).logits[0, -1]
    assert gap(logits, expected) < 0.05

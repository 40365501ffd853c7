"""The language part of a vision-language model runs a layer at a time, as transformers runs it whole."""

import shutil

import pytest
import torch
import transformers

import fewbits
from tests.support import TINY_LLAMA
from tests.support.families import TOWER
from tests.support.language_models import CT, SIZES, divergence, tokens_of

#: Its layers are larger than the decoder's.
RESAMPLER = {"hidden_size": 64, "resampler_depth": 3, "resampler_n_heads": 4, "resampler_head_dim": 16}
SETTINGS = {
    # SmolVLM. It moves its embeddings to the device of its first parameter, which is the tower's.
    "idefics3": {"text_config": SIZES, "vision_config": TOWER, "image_token_id": 511, "pad_token_id": None},
    "idefics2": {"text_config": SIZES, "vision_config": TOWER, "image_token_id": 511, "perceiver_config": RESAMPLER},
    # Without a picture, it passes over its layers of cross-attention.
    "mllama": {
        "text_config": SIZES | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": TOWER | {"num_global_layers": 1, "vision_output_dim": 64, "intermediate_layers_indices": [0]},
        "image_token_index": 511,
    },
}


def saved(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SETTINGS[kind])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAMA / name, folder)
    return folder


@pytest.mark.quick_cases("idefics3-*")
@pytest.mark.parametrize(("kind", "own_text"), [("idefics3", True), ("idefics2", False), ("mllama", False)])
def test_it_is_calibrated_and_scored(tmp_path, text, other_text, kind, own_text):
    source = saved(tmp_path / "source", kind)
    options = {"text": "auto" if own_text else text, "eval_text": other_text, "samples": 4, "seq_len": 32}
    written = fewbits.export(source, "mxfp4", tmp_path / "out", target=CT, effort="fast", **options)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    models = [load(folder).float() for folder in (source, written.path)]
    assert written.kl == pytest.approx(divergence(*models, tokens_of(source, other_text, length=32)), rel=1e-3)
    assert "held in memory" not in " ".join(written.notes)

"""A source may lack a tensor only if its output does not depend on it."""

import re

import pytest
import torch
import transformers

from fewbits import export
from tests.support.families import edit_weights

ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
SEQ2SEQ |= {"pad_token_id": 0, "decoder_start_token_id": 0}
SPEECH = ENCODER | {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10]}


def saved_without(folder, name, settings, lost):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=64, **settings))
    assert any(lost in key for key in model.state_dict())
    model.save_pretrained(folder)
    return edit_weights(folder, lambda weights: [weights.pop(key) for key in list(weights) if lost in key])


@pytest.mark.parametrize(
    ("name", "settings", "lost"),
    [
        ("PegasusForConditionalGeneration", SEQ2SEQ, "embed_positions"),
        ("MarianMTModel", SEQ2SEQ, "embed_positions"),
        ("Wav2Vec2ForCTC", SPEECH, "masked_spec_embed"),
        ("BertModel", ENCODER, "pooler"),
    ],
)
def test_what_is_computed_or_never_read_may_be_absent(tmp_path, name, settings, lost):
    source = saved_without(tmp_path / "source", name, settings, lost)
    assert export(source, "int8", tmp_path / "out").path.is_dir()


@pytest.mark.parametrize(
    ("name", "settings", "lost"),
    [
        ("BartForConditionalGeneration", SEQ2SEQ, "model.encoder.embed_positions.weight"),
        ("Wav2Vec2ForCTC", SPEECH, "lm_head.bias"),
        ("BertForSequenceClassification", ENCODER, "bert.pooler.dense.weight"),
    ],
)
def test_a_tensor_that_the_output_depends_on_is_named(tmp_path, name, settings, lost):
    source = saved_without(tmp_path / "source", name, settings, lost)
    with pytest.raises(ValueError, match=f"lacks {re.escape(lost)},"):
        export(source, "int8", tmp_path / "out")

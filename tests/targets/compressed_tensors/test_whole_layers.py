"""Without transformers' loader to ask, the names alone must show that a model lacks a whole module."""

import pytest

from fewbits import export
from fewbits._checkpoints import open_source
from fewbits._checkpoints.files.model_folder import check_no_missing_projections
from fewbits._targets.compressed_tensors import loading
from tests.support.families import EXPERTS, WITH_RECORDS, edit_weights, save_family


@pytest.mark.parametrize(
    ("family", "lost", "named"),
    [
        ("llama", "layers.1.mlp.", "the MLP of layer 1"),
        ("llama", ".mlp.", "the MLP of layer 0"),
        ("llama", "layers.0.self_attn.", "the attention of layer 0"),
        ("llama", "layers.0.", "layer 0"),
        ("llama", "layers.1.", "layer 1"),
        ("gpt2", "h.1.", "layer 1"),
        ("gemma3", "language_model.model.layers.0.mlp.", "the MLP of layer 0"),
        ("qwen3_moe", "layers.1.mlp.experts.1.", "model.layers.1.mlp.experts.1"),
        ("mixtral", ".experts.3.", "model.layers.0.block_sparse_moe.experts.3"),
        ("deepseek_v3", ".experts.", "the experts of layer 1"),
    ],
)
def test_a_lost_module_is_refused_without_torch(tmp_path, monkeypatch, family, lost, named):
    monkeypatch.setattr(loading, "find_spec", lambda package: None)
    source = save_family(tmp_path / "source", family)
    edit_weights(source, lambda weights: [weights.pop(name) for name in list(weights) if lost in name])
    with pytest.raises(ValueError, match=f"lacks {named}"):
        export(source, "int8", tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in WITH_RECORDS),
        ("granite-4", {"layer_types": ["mamba", "attention"]}),
        ("granite-4", {"layer_types": ["mamba", "attention"], **EXPERTS}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
    ],
)
def test_a_sound_model_lacks_nothing(tmp_path, family, settings):
    check_no_missing_projections(open_source(save_family(tmp_path, family, **settings)))

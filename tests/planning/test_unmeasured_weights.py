"""What a budget on text takes for the loss of an embedding that one backward pass does not price by itself."""

import pytest

import fewbits
from fewbits._checkpoints import open_source
from fewbits._formats import Scheme
from fewbits._planning.losses import losses_from_kl
from tests.support.families import edit_weights, save_family
from tests.support.language_models import SHORT, random_model
from tests.support.mlx_families import load_in_this_process

EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.quick_cases("mlx")
@pytest.mark.parametrize("target", ["mlx", "gguf"])
def test_a_stored_copy_of_a_tied_head_changes_nothing(tmp_path, monkeypatch, text, target):
    def store_a_copy(weights):
        weights["lm_head.weight"] = weights[EMBEDDING].clone()

    def planned(name):
        options = {"target": target, "bits": 5.5, "text": text, "effort": "fast", **SHORT}
        return fewbits.export(source, None, tmp_path / name, **options).plan

    load_in_this_process(monkeypatch)
    source = random_model(tmp_path / "source", tie_word_embeddings=True)
    plain = planned("plain")
    edit_weights(source, store_a_copy)
    with_copy = planned("with-copy")
    assert with_copy.schemes[EMBEDDING] == plain.schemes[EMBEDDING]
    assert with_copy.kl == pytest.approx(plain.kl, rel=0.02)


def test_a_table_for_each_layer_costs_more_than_a_projection(tmp_path):
    source = open_source(save_family(tmp_path / "source", "gemma4_text", num_hidden_layers=20, layer_types=None))
    table = "model.embed_tokens_per_layer.weight"
    scheme = Scheme("mlx4")
    measured = {name: [1.0] for name in source if name.endswith("q_proj.weight")}
    menus = {name: [scheme] for name in (*measured, table)}
    assert losses_from_kl(source, menus, measured).by_tensor[table][scheme] > 5

"""mlx-lm's own loader and logits judge the export of each family."""

import dataclasses
import importlib

import pytest
import transformers

import fewbits
from fewbits._architectures.mlx import families
from fewbits._architectures.mlx.settings import stated_for_mlx
from fewbits._checkpoints import open_source
from tests.support.language_models import edit_json
from tests.support.mlx_families import (
    FAMILIES,
    assert_is_faithful,
    assert_runs_as_decoded,
    config_of,
    convert,
    save_family,
)
from tests.support.runtimes import MLX, runs_in

#: These get another width, so that a module which the config names wrongly would be misread.
USUALLY_PINNED = "*layers.1.*"
PINNED = {"gpt2": "*.h.1.*", "deepseek_v3": "*layers.1.mlp.*"}
#: mlx-lm's converter does not read the names under which transformers saves these.
NOT_CONVERTED = ("mixtral-stacked", "qwen2_moe-stacked", "qwen3_5_moe_text", "qwen3_vl_moe", "gpt_oss", "gpt2")


@runs_in(MLX, lambda case: (FAMILIES[case.name].model_type, "mix"))
@pytest.mark.quick_cases("llama", "qwen3_5_moe-stacked", "gemma4", "granite-4", "gpt_oss")
@pytest.mark.parametrize("name", FAMILIES)
def test_mlx_lm_gives_the_logits_of_the_decoded_weights(tmp_path, name):
    source = save_family(tmp_path / "source", name)
    pins = {PINNED.get(name, USUALLY_PINNED): "mlx6:block=32"}
    written = fewbits.export(source, "mlx4", tmp_path / "out", tensor_types=pins)
    assert written.loading.is_checked
    assert not written.serving.cautions
    assert written.share > 0.85
    assert written.nbytes == sum(file.stat().st_size for file in written.path.iterdir())
    assert_is_faithful(fewbits.diff(source, written.path), least_sqnr=18)
    assert_runs_as_decoded(source, written.path, FAMILIES[name])


@pytest.mark.quick_cases("qwen3_next", "deepseek_v3")
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in NOT_CONVERTED])
def test_mlx_lms_own_conversion_is_traced_back(tmp_path, name):
    source = save_family(tmp_path / "source", name)
    # The converter needs the spellings that the loader does.
    config = config_of(source)
    stated = stated_for_mlx(config)
    is_tied = not any("head" in each or "embed_out" in each for each in open_source(source))
    (stated.get("text_config") or stated)["tie_word_embeddings"] = is_tied
    stated["model_type"] = families.mlx_family(config).model_type or config["model_type"]
    edit_json(source / "config.json", **stated)
    folder = convert(source, tmp_path / "out", q_bits=8, q_group_size=32)
    edit_json(source / "config.json", model_type=config["model_type"])
    # It saves the tokenizer through the family's own class, which does not suit the tiny Llama's.
    assert_is_faithful(fewbits.diff(source, folder, exclude="tokenizer"), least_sqnr=35)


def test_every_record_is_judged():
    judged = {family.model_type for family in FAMILIES.values()}
    assert judged == families.FAMILIES.keys() | families.WITH_TOWERS.keys()


#: A wrong one of these gives some tensor another shape, which the loader refuses. The tie is always stated.
SHOWN_BY_SHAPES = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("n_shared_experts", "n_routed_experts", "first_k_dense_replace", "num_experts", "linear_num_value_heads"),
    *("linear_key_head_dim", "tie_word_embeddings", "model_type"),
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_no_default_of_mlx_lm_stands_in_for_another_of_transformers(model_type):
    from mlx_lm.utils import MODEL_REMAPPING

    family = families.FAMILIES[model_type]
    module = "qwen3_5" if family.model_type else MODEL_REMAPPING.get(model_type, model_type)
    module = importlib.import_module(f"mlx_lm.models.{module}")
    fields = dataclasses.fields(getattr(module, "TextModelArgs", module.ModelArgs))
    in_mlx = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    in_transformers = transformers.AutoConfig.for_model(model_type).to_dict()

    for key, assumed in family.assumes.items():
        assert in_mlx[key] == (tuple(assumed) if isinstance(assumed, list) else assumed), key
    for key in family.defaults.keys() & in_transformers.keys():
        assert family.defaults[key] == in_transformers[key], key

    rope = in_transformers.get("rope_parameters") or {}
    in_transformers |= rope.get("full_attention", rope) if family.rope else {}
    stated = stated_for_mlx({"model_type": model_type})
    stated |= stated.get("rope_parameters", {})
    # Only some kinds of scaling read the length, and their configs state it. Where mlx-lm has None, it derives one.
    keys = in_mlx.keys() & in_transformers.keys() - SHOWN_BY_SHAPES - {"max_position_embeddings", *family.derived}
    lost = [key for key in keys if in_mlx[key] and stated.get(key, in_mlx[key]) != in_transformers[key]]
    assert not lost

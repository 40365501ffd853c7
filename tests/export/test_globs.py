"""`--include` and `--exclude` take the names that people know: of tensors, of modules, and transformers' own."""

import pytest
from gguf import GGUFReader
from safetensors import safe_open

from fewbits import analyze, export, plan
from tests.support import TINY_LLAMA
from tests.support.families import add_draft_layer, edit_weights, save_family


def quantized_modules(source, folder, **globs):
    with safe_open(export(source, "int8", folder, **globs).path / "model.safetensors", "np") as file:
        names = file.keys()
    return {name.removesuffix(".weight_packed") for name in names if name.endswith(".weight_packed")}


@pytest.mark.parametrize(
    ("glob", "count"), [("model.layers.0.mlp.down_proj", 1), ("model.layers.1", 7), ("*.down_proj", 3), ("*.mlp", 9)]
)
def test_a_module_that_is_excluded_is_kept(tmp_path, glob, count):
    quantized = quantized_modules(TINY_LLAMA, tmp_path / "out", exclude=glob)
    assert len(quantized) == 21 - count and not any(glob.lstrip("*") in name for name in quantized)
    report = analyze(TINY_LLAMA, "int8")
    planned = plan(report, bits=9, exclude=glob).schemes
    assert {name.removesuffix(".weight") for name, scheme in planned.items() if scheme} == quantized
    assert len(analyze(TINY_LLAMA, "int8", exclude=glob).rows) == len(report.rows) - count


@pytest.mark.parametrize("glob", ["*embed*", "model.embed_tokens"])
def test_a_glob_for_the_embedding_takes_it(tmp_path, glob):
    quantized = quantized_modules(TINY_LLAMA, tmp_path / "out", include=["*", glob])
    assert len(quantized) == 22 and "model.embed_tokens" in quantized
    assert plan(analyze(TINY_LLAMA, "int8"), bits=9, include=["*", glob]).schemes["model.embed_tokens.weight"]


def embedding_type(source, path):
    written = export(source, "int8", path, include=["*", "*embed*"])
    return next(each.tensor_type.name for each in GGUFReader(written.path).tensors if each.name == "token_embd.weight")


def test_a_glob_for_the_embedding_leaves_the_tower_alone(tmp_path):
    source = save_family(tmp_path / "source", "gemma3")
    assert embedding_type(source, tmp_path / "out.gguf") == "Q8_0"
    quantized = quantized_modules(source, tmp_path / "out", include=["*", "*embed*"])
    assert any("embed_tokens" in name for name in quantized) and not any("vision" in name for name in quantized)
    tower = quantized_modules(source, tmp_path / "tower", include="*vision_tower*", exclude="*.fc2")
    assert tower and all(".encoder.layers." in name or ".head." in name for name in tower)


def test_a_glob_for_the_embedding_leaves_a_drafts_alone(tmp_path):
    source = edit_weights(save_family(tmp_path / "source", "glm4_moe"), add_draft_layer)
    quantized = quantized_modules(source, tmp_path / "out", include=["*", "*embed*"])
    assert [name for name in quantized if "embed" in name] == ["model.embed_tokens"]


def test_a_glob_for_the_embedding_takes_a_ggufs(tmp_path):
    assert embedding_type(export(TINY_LLAMA, "f16", tmp_path / "half.gguf").path, tmp_path / "out.gguf") == "Q8_0"


def test_a_glob_for_projections_takes_no_router(tmp_path):
    quantized = quantized_modules(save_family(tmp_path / "source", "qwen3_moe"), tmp_path / "out", include="*mlp*")
    assert quantized and all(".experts." in name for name in quantized)


def test_the_head_of_a_tied_model_is_its_embedding(tmp_path):
    source = save_family(tmp_path / "source", "llama", tie_word_embeddings=True)
    assert export(source, "q8_0", tmp_path / "all.gguf").kept == []
    (kept,) = export(source, "q8_0", tmp_path / "out.gguf", exclude="lm_head").kept
    assert kept.names == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_glob_that_matches_nothing_is_refused(tmp_path, option):
    globs = {option: ["*.0.*", "model.layers.1.mlp.dwon_proj"]}
    cause = f"--{option} 'model.layers.1.mlp.dwon_proj' matches no .* model.layers.1.mlp.down_proj"
    with pytest.raises(ValueError, match=cause):
        export(TINY_LLAMA, "int8", tmp_path / "out", **globs)
    with pytest.raises(ValueError, match=cause):
        plan(analyze(TINY_LLAMA, "int8"), bits=9, **globs)
    assert not any(tmp_path.iterdir())

"""`--tensor-type`, and globs on the target's own names."""

import pytest
from safetensors import safe_open

from fewbits import Plan, analyze, export, plan
from fewbits._cli import run
from tests.support import TINY_LLAMA
from tests.support.families import save_family
from tests.support.language_models import edited_llama
from tests.support.llama_cpp import fields_of, types_of

DOWNS = [f"blk.{layer}.ffn_down.weight" for layer in range(3)]


@pytest.mark.parametrize("glob", ["blk.*.ffn_down*", "*.mlp.down_proj", "model.layers.*.down_proj.weight"])
def test_the_rest_is_chosen_within_the_budget(tmp_path, glob):
    free = export(TINY_LLAMA, path=tmp_path / "free.gguf", size="300kB")
    pinned = export(TINY_LLAMA, path=tmp_path / "out.gguf", size="300kB", tensor_types={glob: "q8_0"})
    assert "Q8_0" not in {types_of(free.path)[name] for name in DOWNS}
    assert {types_of(pinned.path)[name] for name in DOWNS} == {"Q8_0"}
    assert 295_000 < pinned.path.stat().st_size <= 300_000


@pytest.mark.parametrize("request_words", [["-f", "q4_0"], ["-f", "q4_k_m"], ["--bits", "6"]])
def test_the_first_glob_counts_and_all_are_in_the_recipe(tmp_path, request_words):
    pins = ["blk.0.ffn*=f16", "blk.*.ffn_down*=iq4_nl:scale=search", "token_embd=q5_1"]
    options = [word for pin in pins for word in ("--tensor-type", pin)]
    assert run(["quantize", str(TINY_LLAMA), *request_words, *options, "-o", str(tmp_path / "out.gguf")]) == 0
    types = types_of(tmp_path / "out.gguf")
    assert [types[name] for name in (*DOWNS, "token_embd.weight")] == ["F16", "IQ4_NL", "IQ4_NL", "Q5_1"]
    assert types["blk.0.ffn_norm.weight"] == "F32"
    assert all(pin in fields_of(tmp_path / "out.gguf")["fewbits.recipe"] for pin in pins)


def test_under_a_budget_fused_weights_follow_a_pinned_one(tmp_path):
    written = export(TINY_LLAMA, path=tmp_path / "out", bits=6, tensor_types={"*.0.self_attn.v_proj": "fp8_e4m3"})
    with safe_open(written.path / "model.safetensors", "pt") as file:
        names = file.keys()
        in_fp8 = [name for name in names if name.endswith("weight") and file.get_slice(name).get_dtype() == "F8_E4M3"]
    assert sorted(in_fp8) == [f"model.layers.0.self_attn.{part}_proj.weight" for part in "kqv"]


def test_fused_weights_with_two_pins_are_both_named(tmp_path):
    with pytest.raises(ValueError, match=r"mxfp8_e4m3 to \S+k_proj.weight and int8 to \S+q_proj.weight"):
        export(TINY_LLAMA, path=tmp_path / "out", bits=9, tensor_types={"*q_proj": "int8", "*k_proj": "mxfp8"})


def test_beside_a_quantized_embedding_all_weights_follow_a_pin(tmp_path):
    options = {"include": ["*", "*embed*"], "tensor_types": {"*q_proj": "int8:block=64"}}
    written = export(TINY_LLAMA, path=tmp_path / "out", bits=9, **options)
    assert set(written.plan.schemes.values()) == {"int8:block=64"}


@pytest.mark.parametrize("request_options", [{"scheme_or_plan": "q4_0"}, {"bits": 6}])
def test_a_pin_on_a_stored_copy_of_a_tied_head_takes_the_embedding(tmp_path, request_options):
    def copy_embedding(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    source = edited_llama(tmp_path / "source", copy_embedding)
    written = export(source, path=tmp_path / "out.gguf", tensor_types={"lm_head": "q4_1"}, **request_options)
    assert types_of(written.path)["token_embd.weight"] == "Q4_1"


def test_a_pin_on_a_tower_that_is_left_out_is_refused(tmp_path):
    source = save_family(tmp_path / "source", "gemma3")
    with pytest.raises(ValueError, match="only weights that gguf does not hold"):
        export(source, path=tmp_path / "out.gguf", bits=6, tensor_types={"*vision_tower*": "q8_0"})


def test_the_targets_names_take_whole_stacks_of_experts(tmp_path):
    source = save_family(tmp_path / "source", "mixtral")
    options = {"tensor_types": {"blk.0.ffn_down_exps": "q8_0"}, "exclude": "blk.1.ffn_*_exps.weight"}
    types = types_of(export(source, "q4_0", tmp_path / "out.gguf", **options).path)
    stacks = [f"blk.{layer}.ffn_{part}_exps.weight" for layer in (0, 1) for part in ("up", "down")]
    assert [types[name] for name in stacks] == ["Q4_0", "Q8_0", "F32", "F32"]
    only = types_of(export(source, "q4_0", tmp_path / "only.gguf", include="blk.0.attn_*").path)
    assert {name.split(".")[2] for name, kind in only.items() if kind != "F32"} == {
        f"attn_{part}" for part in ("q", "k", "v", "output")
    }


def test_a_plan_takes_a_type_that_its_report_lacks(tmp_path):
    analyze(TINY_LLAMA, ["q4_0", "q8_0"]).save(tmp_path / "report.json")
    words = ["--bits", "5.5", "--tensor-type", "blk.*.ffn_down*=q5_1", "-o", str(tmp_path / "plan.json")]
    assert run(["plan", str(tmp_path / "report.json"), *words]) == 0
    chosen = Plan.load(tmp_path / "plan.json")
    written = export(TINY_LLAMA, chosen, tmp_path / "out.gguf", tensor_types={"blk.2.ffn_down": "q4_1"})
    assert [types_of(written.path)[name] for name in DOWNS] == ["Q5_1", "Q5_1", "Q4_1"] and 5.4 < chosen.bits <= 5.5
    with pytest.raises(ValueError, match="holds no conversion"):
        plan(analyze(TINY_LLAMA, "q8_0"), bits=9, tensor_types={"blk.0": "f16"})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tensor-type", "blk.0.ffn_dwon.weight=q8_0"], "such as blk.0.ffn_down.weight"),
        (["--tensor-type", "ffn_down=q8_0"], "such as blk.0.ffn_down.weight: try '*ffn_down*'"),
        (["--tensor-type", "*norm*=q8_0"], "matches no weight of a linear layer"),
        (["--tensor-type", "blk.0=q8_0", "--exclude", "blk.0"], "leaves out"),
        (["--tensor-type", "blk.0=q6_k"], "multiple of 256"),
        (["--tensor-type", "blk.0=q4_k_m"], "is a mix"),
        (["--tensor-type", "blk.0=nf4"], "cannot hold nf4"),
        (["--tensor-type", "*ffn*=q8_0"], "scales counted. --tensor-type fixes the type of 9 tensors"),
        (["--tensor-type", "q8_0"], "is not GLOB=TYPE"),
        (["--tensor-type", "blk.0=q8_0", "--tensor-type", "blk.0=q4_0"], "twice"),
    ],
)
def test_a_pin_that_cannot_hold_is_refused(tmp_path, capsys, words, cause):
    assert run(["quantize", str(TINY_LLAMA), "--bits", "5.5", *words, "-o", str(tmp_path / "out.gguf")]) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_beside_int8_inputs_a_pinned_int8_is_scaled_by_row_as_a_named_one_is(tmp_path):
    named = export(TINY_LLAMA, "int8", tmp_path / "named", activations="int8")
    pinned = export(TINY_LLAMA, "int8", tmp_path / "pinned", activations="int8", tensor_types={"*.down_proj": "int8"})
    assert (pinned.path / "model.safetensors").read_bytes() == (named.path / "model.safetensors").read_bytes()

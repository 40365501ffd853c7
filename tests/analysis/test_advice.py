"""The advice of `analyze`, against what its commands write and refuse."""

import json
import multiprocessing
import shlex
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader

from fewbits import analyze, diff, export
from fewbits._cli import run
from tests.support import TINY_LLAMA, gaussian, run_python
from tests.support.families import save_family
from tests.support.gguf_files import save_gguf
from tests.support.language_models import edit_json, edited_llama, random_model
from tests.support.mlx_families import load_in_this_process

CT = "compressed-tensors"
TARGETS = ("gguf", CT, "mlx")
WIDE = {"hidden_size": 256, "intermediate_size": 512}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_in_this_process(monkeypatch)


def ladders(source, *arguments, **options):
    return {ladder["target"]: ladder for ladder in analyze(source, *arguments, **options).advice["ladders"]}


def recommended(ladder):
    return next(rung for rung in ladder["rungs"] if rung["name"] == ladder["recommended"])


def written(rung):
    """Run the rung's command, and check the size of what that writes."""
    _, *arguments = shlex.split(rung["command"])
    assert run(arguments) == 0, rung["command"]
    path = Path(arguments[-1])
    files = list(path.iterdir()) if path.is_dir() else [path]
    assert rung["bytes"] == pytest.approx(sum(file.stat().st_size for file in files), rel=0.01), rung["command"]
    return path


SOURCES = {
    "dense": lambda: random_model(Path("dense"), **WIDE),
    "narrow rows": lambda: random_model(
        Path("narrow"), hidden_size=192, intermediate_size=96, tie_word_embeddings=True
    ),
    "experts": lambda: save_family(Path("experts"), "qwen3_moe", norm_topk_prob=True),
    "gguf": lambda: export(random_model(Path("dense"), **WIDE), "bf16", "dense-BF16.gguf").path,
}


@pytest.mark.quick_cases("dense")
@pytest.mark.parametrize("kind", SOURCES)
def test_every_rung_is_the_file_that_its_command_writes(kind):
    found = ladders(SOURCES[kind]())
    assert [len(found[target]["rungs"]) for target in TARGETS] == ([5, 0, 0] if kind == "gguf" else [5, 4, 5])
    for rung in found[CT]["rungs"] + found["mlx"]["rungs"]:
        written(rung)
    for rung in found["gguf"]["rungs"]:
        tensors = [each for each in GGUFReader(written(rung)).tensors if each.tensor_type.name != "F32"]
        values = sum(each.n_elements for each in tensors)
        for name, share in rung["types"].items():
            of_type = sum(each.n_elements for each in tensors if each.tensor_type.name == name.upper())
            assert share == pytest.approx(of_type / values), (rung["name"], name)


@pytest.mark.slow
def test_the_errors_are_those_of_the_written_file():
    source = random_model(Path("dense"), **WIDE)
    for ladder in ladders(source).values():
        assert ladder["rungs"][0]["error"] > 5 * ladder["rungs"][-1]["error"]
        rung = recommended(ladder)
        errors = {row["name"]: 10 ** (-row["sqnr"] / 20) for row in diff(source, written(rung)).rows if row["sqnr"]}
        assert min(errors.values()) * 0.7 < rung["error"] < max(errors.values())
        assert len(ladder["worst"]) == 5
        for tensor in ladder["worst"]:
            assert tensor["error"] == pytest.approx(errors[tensor["name"]], rel=0.1)


def test_without_text_the_usual_choices_are_recommended():
    found = ladders(random_model(Path("dense"), **WIDE))
    assert [found[target]["recommended"] for target in TARGETS] == ["Q4_K_M", "FP8_DYNAMIC", "mlx5"]


def test_with_text_the_kl_decides_and_the_command_calibrates(text):
    found = ladders(TINY_LLAMA, text=text, samples=4, seq_len=64)
    for ladder in found.values():
        kls = [rung["kl"] for rung in ladder["rungs"]]
        assert recommended(ladder)["kl"] == next(kl for kl in kls if kl <= 0.05)
        assert f"--text {text} --samples 4 --seq-len 64 -f " in recommended(ladder)["command"]
    written(recommended(found["gguf"]))

    smallest = found[CT]["rungs"][0]
    uncalibrated = export(TINY_LLAMA, smallest["name"], "uncalibrated").path
    measured = diff(TINY_LLAMA, uncalibrated, text=text, samples=4, seq_len=64).kl
    assert measured / 2 < smallest["kl"] < measured * 2


def test_commands_survive_the_shell_and_carry_the_globs(capsys):
    shutil.copytree(TINY_LLAMA, "-my model's")
    for ladder in ladders("-my model's", include="*.layers.*", exclude="*.mlp.*").values():
        written(recommended(ladder))
        assert "Quantized 12 tensors" in capsys.readouterr().out


@pytest.mark.slow
def test_commands_carry_the_imatrix():
    entries = {
        "blk.0.attn_q.weight.in_sum2": np.exp(2 * gaussian(1, 128)),
        "blk.0.attn_q.weight.counts": np.ones((1, 1), "f4"),
    }
    save_gguf("importance.gguf", entries)
    plain = ladders(TINY_LLAMA)
    assert "--text" not in analyze(TINY_LLAMA, imatrix="importance.gguf").advice["rule"]
    for target, ladder in ladders(TINY_LLAMA, imatrix="importance.gguf").items():
        rung = recommended(ladder)
        assert " --imatrix importance.gguf " in rung["command"] and rung["error"] != recommended(plain[target])["error"]
        written(rung)


def test_a_family_without_a_record_is_sized_with_its_experts_quantized():
    written(recommended(ladders(save_family(Path("model"), "qwen2_moe-stacked"))[CT]))


def test_a_rung_that_keeps_most_weights_says_why():
    (note,) = ladders(save_family(Path("model"), "granitemoe"))[CT]["notes"]
    assert "of the weights unquantized: " in note and "experts" in note


def spoil_a_norm(weights):
    weights["model.norm.weight"][0] = np.nan


def drop_a_norm(weights):
    del weights["model.layers.1.input_layernorm.weight"]


def with_another_tokenizer(folder):
    described = json.loads((TINY_LLAMA / "tokenizer.json").read_text())
    edit_json(edited_llama(folder) / "tokenizer.json", model=described["model"] | {"end_of_word_suffix": "</w>"})


def without_a_tokenizer(folder):
    shutil.copytree(TINY_LLAMA, folder, ignore=shutil.ignore_patterns("tokenizer*"))


@pytest.mark.quick_cases("family", "nan")
@pytest.mark.parametrize(
    ("make", "causes"),
    [
        (lambda folder: save_family(folder, "gpt_neox"), {"gguf": "does not convert", "mlx": "intermediate_size"}),
        (lambda folder: save_family(folder, "gpt2"), {CT: "vLLM will not load it"}),
        (lambda folder: edited_llama(folder, hidden_act="relu"), {"gguf": "hidden_act", "mlx": "hidden_act"}),
        (with_another_tokenizer, {"gguf": "end_of_word_suffix"}),
        (without_a_tokenizer, dict.fromkeys(TARGETS, "tokenizer")),
        (lambda folder: edited_llama(folder, spoil_a_norm), dict.fromkeys(TARGETS, "model.norm.weight holds NaN")),
        (lambda folder: edited_llama(folder, drop_a_norm), dict.fromkeys(TARGETS, "layers.1.input_layernorm")),
        (
            lambda folder: edited_llama(folder, intermediate_size=256),
            dict.fromkeys(["gguf", CT], "mlp.down_proj") | {"mlx": "does not load"},
        ),
    ],
    ids=["family", "transposed", "setting", "tokenizer", "no tokenizer", "nan", "no norm", "shape"],
)
def test_what_the_source_refuses_gets_the_reason_and_no_command(make, causes):
    make(Path("model"))
    for target, ladder in ladders("model").items():
        if target in causes:
            assert (ladder["recommended"], ladder["rungs"]) == (None, [])
            assert causes[target] in ladder["reason"]
        else:
            written(recommended(ladder))


def test_a_rung_whose_scales_cannot_follow_a_weight_is_left_out():
    def enlarge(weights):
        weights["model.layers.1.mlp.up_proj.weight"][5, 5] = 1e9

    ladder = ladders(edited_llama(Path("model"), enlarge))["gguf"]
    assert [rung["name"] for rung in ladder["rungs"]] == ["Q3_K_M", "Q4_K_M", "Q5_K_M"]
    assert "No Q8_0: model.layers.1.mlp.up_proj.weight reaches" in ladder["notes"][-1]
    written(recommended(ladder))


@pytest.mark.slow
def test_a_quantized_source_is_only_made_smaller():
    source = random_model(Path("dense"), **WIDE)
    from_8_bits = ladders(export(source, "q8_0", "8.gguf").path)["gguf"]
    assert from_8_bits["recommended"] == "Q4_K_M" and from_8_bits["rungs"][-1]["name"] == "Q6_K"
    from_4_bits = ladders(export(source, "q4_k_m", "4.gguf").path)["gguf"]
    assert from_4_bits["recommended"] is None and "Ship it as it is" in from_4_bits["reason"]


def test_a_family_that_mlx_lm_may_lack_gets_no_command():
    ladder = ladders(save_family(Path("model"), "opt"))["mlx"]
    assert not ladder["rungs"] and "opt was not tested in mlx-lm" in ladder["reason"]


def test_a_folder_for_mlx_is_shipped_already_only_there():
    found = ladders(export(random_model(Path("dense"), **WIDE), "mlx4", "for-mlx").path)
    assert "Ship it as it is" in found["mlx"]["reason"] and found[CT]["recommended"] == "FP8_DYNAMIC"


def test_named_presets_are_the_rungs_and_named_schemes_the_rows():
    report = analyze(TINY_LLAMA, ["q4_k_s", "mxfp4"])
    (ladder,) = report.advice["ladders"]
    assert [rung["name"] for rung in ladder["rungs"]] == ["Q4_K_S"]
    # llama-quantize's Q4_K falls back to Q5_0 in rows as narrow as these.
    assert {row["scheme"] for row in report.rows} == {"mxfp4", "q5_0"}
    assert analyze(TINY_LLAMA, "q4_k").advice is None
    assert {row["scheme"] for row in analyze(random_model(Path("dense"), **WIDE), "Q4_K_M").rows} == {"q4_k"}


def test_a_name_of_llm_compressors_is_measured_in_the_group_that_its_file_has():
    report = analyze(TINY_LLAMA, "W4A16")
    (ladder,) = report.advice["ladders"]
    assert {row["scheme"] for row in report.rows} == {"int4:scale=search,block=64"}
    config = json.loads((written(recommended(ladder)) / "config.json").read_text())
    assert config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] == 64


@pytest.mark.slow
def test_names_that_round_activations_are_planned_with_them():
    source = random_model(Path("dense"), **WIDE, head_dim=128)
    ladder = ladders(source, ["W8A8", "FP8_BLOCK", "FP8"])[CT]
    assert {rung["name"] for rung in ladder["rungs"]} == {"W8A8", "FP8_BLOCK"}
    assert "No FP8: FP8 has static scales" in ladder["notes"][0]
    for rung in ladder["rungs"]:
        written(rung)


def test_named_presets_are_judged_from_the_smallest_up():
    ladder = ladders(random_model(Path("dense"), **WIDE), ["Q5_K_M", "Q4_K_M"])["gguf"]
    assert [rung["name"] for rung in ladder["rungs"]] == ["Q4_K_M", "Q5_K_M"]
    assert ladder["recommended"] == "Q4_K_M"


@pytest.mark.slow
def test_workers_in_other_processes_give_the_same_advice():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        assert analyze(TINY_LLAMA, "q4_k_m", executor=executor).advice == analyze(TINY_LLAMA, "q4_k_m").advice


def test_what_is_no_model_gets_no_advice():
    arrays = {"layers.0.mlp.up_proj.weight": gaussian(32, 32)}
    assert analyze(arrays).advice is None
    with pytest.raises(ValueError, match="Q4_K_M names a whole file"):
        analyze(arrays, "Q4_K_M")


def test_weights_away_from_their_folder_are_told_what_the_advice_needs():
    shutil.copy(TINY_LLAMA / "model.safetensors", "model.safetensors")
    report = analyze("model.safetensors")
    assert report.advice is None and "give the model's folder" in str(report)
    assert analyze("model.safetensors", "mxfp4").notes == []


@pytest.mark.quick_cases("llama", "t5")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "bert", "t5", "gguf"])
def test_text_is_suggested_only_where_it_is_taken(family):
    source = export(TINY_LLAMA, "bf16", "model.gguf").path if family == "gguf" else save_family(Path("model"), family)
    is_suggested = "add --text auto" in analyze(source).advice["rule"]
    status = run(["analyze", str(source), "-f", "int8", "--text", "auto", "--samples", "2", "--seq-len", "16"])
    assert status == (0 if is_suggested else 2)


def test_an_output_is_named_after_its_model_and_is_never_the_source():
    folder = shutil.copytree(TINY_LLAMA, Path("tiny"))
    assert written(recommended(ladders(folder / "model.safetensors")["gguf"])) == Path("tiny-Q4_K_M.gguf")
    # Others' files of this name can be larger than llama-quantize's.
    export(TINY_LLAMA, "q8_0", "large-Q4_K_M.gguf")
    assert written(recommended(ladders("large-Q4_K_M.gguf")["gguf"])) == Path("large-fewbits-Q4_K_M.gguf")


def test_the_advice_needs_neither_torch_nor_transformers():
    program = "import sys, fewbits; print(fewbits.analyze(sys.argv[1]), {'torch', 'transformers'} & set(sys.modules))"
    done = run_python("-c", program, TINY_LLAMA)
    assert "For llama.cpp, ship" in done.stdout and done.stdout.endswith(" set()\n"), done.stderr

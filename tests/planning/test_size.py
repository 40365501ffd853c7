"""`--size`, and the presets that stand for one."""

import re

import pytest

from fewbits import Plan, analyze, diff, export, plan
from tests.support import TINY_LLAMA, run_python
from tests.support.language_models import SHORT, edited_llama, loaded, random_model
from tests.support.llama_cpp import types_of, wide_model

SMALL_BLOCKS = {"MXFP4", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}


def bytes_at(path):
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def reachable(tmp_path, name):
    with pytest.raises(ValueError, match=r"cannot be reached: .* takes from .* to ") as refusal:
        export(TINY_LLAMA, None, tmp_path / name, size=1000)
    assert not [*tmp_path.iterdir()]
    return int(re.search(r"\(([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


@pytest.mark.parametrize("name", ["out.gguf", "out"])
def test_a_size_is_used_and_never_exceeded(tmp_path, name):
    least, errors = reachable(tmp_path, name), []
    for size in (least, least + 1, int(1.2 * least), int(1.4 * least)):
        written = export(TINY_LLAMA, None, tmp_path / f"{size}{name}", size=size)
        assert 0.97 * size < written.nbytes == bytes_at(written.path) == written.plan.nbytes <= size
        errors.append(diff(TINY_LLAMA, written.path).totals[0]["sqnr"])
    assert errors[1] < errors[2] < errors[3]
    if name == "out":
        loaded(written.path)
    else:
        assert {"F32"} < {*types_of(written.path).values()} <= {"F32", *SMALL_BLOCKS}


def test_a_mix_of_four_bits_prefers_the_type_that_cpus_repack(tmp_path):
    source = wide_model(tmp_path / "model", "llama", num_hidden_layers=8)
    types = [*types_of(export(source, "Q4_K_M", tmp_path / "out.gguf").path).values()]
    assert types.count("Q4_K") > 2 * types.count("IQ4_XS")


def test_a_size_beyond_the_largest_mix_gives_that_and_says_so(tmp_path):
    written = export(TINY_LLAMA, None, tmp_path / "out.gguf", size="1GB")
    assert {*types_of(written.path).values()} == {"F32", "Q8_0"} and "well below 1 GB" in str(written)


@pytest.mark.quick_cases("out.gguf")
@pytest.mark.parametrize("name", ["out.gguf", "out"])
def test_text_gives_a_better_file_of_the_same_size(tmp_path, text, other_text, name):
    size = int(1.15 * reachable(tmp_path, name))
    plain = export(TINY_LLAMA, None, tmp_path / f"plain{name}", size=size)
    written = export(TINY_LLAMA, None, tmp_path / name, size=size, text=text, eval_text=other_text, **SHORT)
    assert bytes_at(written.path) <= size
    assert written.kl < 0.75 * diff(TINY_LLAMA, plain.path, text=other_text, **SHORT).kl


@pytest.mark.parametrize("end", ["model.embed_tokens.weight", "lm_head.weight"])
def test_the_kl_of_the_embedding_and_the_head_is_predicted(tmp_path, text, end):
    def untie(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    source = edited_llama(tmp_path / "source", untie, tie_word_embeddings=False)
    report = analyze(source, "q4_0", text=text, **SHORT)
    alone = Plan(schemes={row["name"]: "q4_0" if row["name"] == end else None for row in report.rows})
    measured = diff(source, export(source, alone, tmp_path / "out.gguf").path, text=text, **SHORT).kl
    assert next(row["kl"] for row in report.rows if row["name"] == end) == pytest.approx(measured, rel=0.4)


def test_a_plan_for_a_size_holds_when_it_is_exported(tmp_path):
    report = analyze(TINY_LLAMA, ["q4_0", "q5_0", "q8_0"])
    plan(report, size="400kB").save(tmp_path / "plan.json")
    chosen = Plan.load(tmp_path / "plan.json")
    assert chosen.target == "gguf" and len({*chosen.schemes.values()} - {None}) > 1
    assert 390_000 < bytes_at(export(TINY_LLAMA, chosen, tmp_path / "out.gguf").path) <= 400_000


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-f", "q4_k_x"], "unknown format or preset 'q4_k_x'.*Q4_K_[SM]"),
        (["-f", "q4_k_m", "--target", "compressed-tensors"], "Q4_K_M is for gguf"),
        (["-f", "q4_k", "--target", "compressed-tensors"], "cannot hold q4_k.*ends in .gguf"),
        (["--size", "big"], "size.*'big'"),
        (["--size", "4.5"], "size.*4.5"),
        (["--size", "1MB", "--imatrix", "absent.gguf"], "absent.gguf"),
    ],
)
def test_bad_input_is_refused_in_one_line(tmp_path, options, cause):
    done = run_python("-m", "fewbits", "quantize", TINY_LLAMA, *options, "-o", "out.gguf", cwd=tmp_path)
    assert done.returncode == 2 and re.search(cause, done.stderr) and not [*tmp_path.iterdir()]


@pytest.mark.parametrize(("kind", "is_taken"), [("llama", True), ("opt", False), ("bloom", False)])
def test_a_budget_takes_a_folders_head_only_where_vllm_is_known_to_read_it(tmp_path, kind, is_taken):
    source = random_model(tmp_path / "source", kind, tie_word_embeddings=False)
    written = export(source, path=tmp_path / "out", bits=5)
    assert bool(written.plan.schemes.get("lm_head.weight")) == is_taken

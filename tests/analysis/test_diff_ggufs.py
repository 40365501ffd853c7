"""`diff` on GGUFs alone, which llama.cpp runs, and on several files at once."""

import csv
import json
import re

import gguf
import numpy as np
import pytest

from fewbits import Comparison, Report, diff, export
from fewbits._cli import run
from fewbits._engines.llama_cpp.process import LlamaCppError
from tests.support import TINY_LLAMA, gaussian, run_python
from tests.support.converted_families import converted
from tests.support.gguf_files import edited_gguf, save_t5, with_nan, with_noise
from tests.support.llama_cpp import llama, types_of
from tests.support.llama_logits import mean_kl

Value = gguf.GGUFValueType
SHORT = {"samples": 2, "seq_len": 48}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return {kind: export(TINY_LLAMA, kind, folder / f"{kind}.gguf").path for kind in ("f16", "q8_0", "q4_0")}


@pytest.fixture
def command(text, capsys):
    def run_diff(*arguments):
        status = run(["diff", *map(str, arguments), "--text", str(text), "--samples", "2", "--seq-len", "48"])
        return status, *capsys.readouterr()

    return run_diff


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_same_text_gives_llama_perplexitys_kl(tiny, text, tmp_path, adds_bos):
    keys = {"tokenizer.ggml.add_bos_token": adds_bos}
    files = [edited_gguf(tiny[kind], tmp_path / f"{kind}.gguf", keys=keys) for kind in ("f16", "q4_0")]
    for file in files:
        saving = "--kl-divergence-base", file.with_suffix(".logits")
        llama("llama-perplexity", "-m", file, "-f", text, "-c", 32, "--chunks", 12, "-t", 1, *saving)
    (report,) = diff(files[0], files[1:], text=text, samples=12, seq_len=32).reports
    assert report.kl == pytest.approx(mean_kl(*(file.with_suffix(".logits") for file in files)), rel=0.005)


def test_a_diff_needs_no_torch_and_names_the_tensor_to_blame(tiny, text, tmp_path):
    damaged = with_noise(tiny["q8_0"], tmp_path / "damaged.gguf", "blk.1.ffn_down.weight")
    program = "import sys; sys.modules.update(torch=None, transformers=None); import fewbits._cli as cli; cli.main()"
    outputs = [part for suffix in ("json", "csv", "html") for part in ("-o", tmp_path / f"diff.{suffix}")]
    options = "--text", text, "--samples", 2, "--seq-len", 48, *outputs
    done = run_python("-c", program, "diff", tiny["f16"], damaged, *options, COLUMNS=80)
    assert done.returncode == 0, done.stderr
    report = Report.load(tmp_path / "diff.json")
    assert f"99th percentile {report.score['kl_p99']:.3g}, largest {report.score['kl_max']:.3g}" in done.stdout
    assert "Most to blame: layer 1 (" in done.stdout
    assert re.search(r"\ntensor +type +KL.*\nblk\.1\.ffn_down\.weight +F32", done.stdout)
    with (tmp_path / "diff.csv").open() as table:
        assert {row["name"]: row["type"] for row in csv.DictReader(table)} == types_of(damaged)


def test_the_score_outlives_a_failure_to_blame(tiny, text, monkeypatch):
    def abort(*arguments):
        raise LlamaCppError("llama.cpp aborted")

    monkeypatch.setattr("fewbits._analysis.gguf_scores.blame", abort)
    report = diff(tiny["f16"], tiny["q4_0"], text=text, **SHORT)
    assert report.kl > 0.01 and "No tensor is blamed: llama.cpp aborted." in report.notes


def test_a_gate_judges_each_file(tiny, tmp_path, command):
    broken = with_nan(tiny["f16"], tmp_path / "broken.gguf", "output_norm.weight")
    kls = [report.kl for report in diff_of(command, tmp_path, *tiny.values()).reports]
    assert command(*tiny.values(), "--max-kl", 1.01 * kls[1])[0] == 0
    status, shown, errors = command(*tiny.values(), broken, "--max-kl", 1.01 * kls[0])
    failed = re.findall(r"failed: \S+/(\S+): the KL is (not finite)?", errors)
    assert status == 1 and failed == [("q4_0.gguf", ""), ("broken.gguf", "not finite")] and "NaN" in shown


def diff_of(command, folder, *files):
    assert command(*files, "-o", folder / "all.json")[0] == 0
    return Comparison.load(folder / "all.json")


@pytest.mark.slow
def test_a_setting_is_run_as_the_file_has_it_and_still_fails_the_gate(tiny, tmp_path, command):
    keys = {"llama.rope.freq_base": 100.0, "tokenizer.chat_template": "{{ messages }}"}
    other = edited_gguf(tiny["f16"], tmp_path / "other.gguf", keys=keys)
    status, _, errors = command(tiny["f16"], other, "--max-kl", 100, "-o", tmp_path / "diff.json")
    report = Report.load(tmp_path / "diff.json")
    assert status == 1 and "rope_theta differs" in errors and "chat_template differs" in errors
    assert report.kl > 0.01 and any(note.endswith("the KL leaves out chat_template.") for note in report.notes)
    excluded = "--exclude", "rope_theta", "--exclude", "chat_template"
    assert command(tiny["f16"], other, "--max-kl", 100, *excluded)[0] == 0
    assert command(tiny["f16"], other, "--max-kl", 0.01, *excluded)[0] == 1


def test_globs_choose_rows_and_the_kl_says_that_it_counts_the_rest(tiny, text):
    whole, part = (diff(tiny["f16"], [tiny["q4_0"]], text=text, exclude=globs, **SHORT) for globs in (None, "blk.*"))
    assert part.reports[0].kl == whole.reports[0].kl and len(part.reports[0].rows) == 2
    assert "whole files" in str(part) and "whole files" not in str(whole)


def test_an_embedding_model_is_judged_by_its_cosine(tiny, tmp_path, command):
    bert = converted("bert")
    noisy = with_noise(bert, tmp_path / "noisy.gguf", "blk.1.ffn_down.weight")
    status, shown, errors = command(bert, noisy, "--min-cosine", 0.999999, "-o", tmp_path / "diff.json")
    report = Report.load(tmp_path / "diff.json")
    assert status == 1 and "the mean cosine is" in errors and report.kl is None
    assert f"{report.score['cosine']:.6f}" in shown and "Most to blame: layer 1 (100%)" in shown
    assert command(bert, noisy, bert, "--min-cosine", report.score["cosine"])[0] == 0
    broken = with_nan(bert, tmp_path / "broken.gguf", "blk.1.layer_output_norm.weight")
    assert command(bert, broken, "--min-cosine", -1)[0] == 1
    for file, gate, other in ((bert, "--max-kl", "--min-cosine"), (tiny["f16"], "--min-cosine", "--max-kl")):
        status, shown, errors = command(file, file, gate, 0.5)
        assert (status, shown) == (2, "") and errors.endswith(f"use {other}\n")


def test_a_rerankers_head_is_not_vouched_for(tmp_path, command):
    keys = {"bert.pooling_type": (int(gguf.PoolingType.RANK), Value.UINT32)}
    reranker = edited_gguf(converted("bert"), tmp_path / "reranker.gguf", keys=keys)
    status, _, errors = command(reranker, reranker, "--min-cosine", 0.9)
    assert status == 1 and "--exclude head" in errors
    assert command(reranker, reranker, "--min-cosine", 0.9, "--exclude", "head")[0] == 0


def test_t5_gets_a_kl(tiny, text, tmp_path):
    source = save_t5(tmp_path / "source.gguf", "t5", tiny["f16"])
    noisy = with_noise(source, tmp_path / "noisy.gguf", "enc.blk.0.ffn_down.weight")
    assert diff(source, noisy, text=text, **SHORT).kl > 1e-4


@pytest.mark.slow
def test_a_comparison_has_each_files_size_and_opens_again(tiny, text, tmp_path, command, capsys):
    comparison = diff_of(command, tmp_path, tiny["f16"], tiny["q8_0"], tiny["q4_0"], tiny["f16"])
    for record, kind in zip(comparison.records(), ("q8_0", "q4_0", "f16"), strict=True):
        tensors = gguf.GGUFReader(tiny[kind]).tensors
        bits = 8 * sum(tensor.n_bytes for tensor in tensors) / sum(tensor.n_elements for tensor in tensors)
        assert (record["bytes"], record["bits"]) == (tiny[kind].stat().st_size, pytest.approx(bits))
    assert comparison.reports[1].score == diff(tiny["f16"], tiny["q4_0"], text=text, **SHORT).score
    assert not any("kl" in row for report in comparison.reports for row in report.rows)
    assert json.loads((tmp_path / "all.json").read_text())["files"] == comparison.records()

    assert run(["show", str(tmp_path / "all.json"), "-o", str(tmp_path / "all.csv")]) == 0
    assert re.search(r"\nf16\.gguf .* 0 +0 +0 +100\.0%", capsys.readouterr().out)
    with (tmp_path / "all.csv").open() as table:
        assert [float(row["kl"]) for row in csv.DictReader(table)] == [report.kl for report in comparison.reports]
    with pytest.raises(ValueError, match="is a comparison"):
        Report.load(tmp_path / "all.json")


def test_every_file_is_checked_before_any_is_measured(tiny, text, tmp_path):
    narrow = edited_gguf(tiny["f16"], tmp_path / "narrow.gguf", {"output_norm.weight": gaussian(64)})
    causes = {narrow: "shape", tmp_path / "absent.gguf": "absent", TINY_LLAMA: "cannot run both"}
    for last, cause in causes.items():
        with pytest.raises((ValueError, OSError), match=cause):
            diff(tiny["f16"], [tiny["q8_0"], last], text=text, progress=lambda *_: pytest.fail("work began"), **SHORT)


@pytest.mark.slow
def test_a_folder_is_compared_with_folders_and_ggufs(tiny, text, tmp_path):
    folder = export(TINY_LLAMA, "int4", tmp_path / "int4").path
    comparison = diff(TINY_LLAMA, [tiny["q8_0"], folder, TINY_LLAMA], text=text, **SHORT)
    first, second, same = comparison.records()
    assert second["kl"] == diff(TINY_LLAMA, folder, text=text, **SHORT).kl > first["kl"] > same["kl"] == 0
    assert second["bytes"] == (folder / "model.safetensors").stat().st_size and 4 < second["bits"] < 7


def test_without_text_the_error_is_compared():
    exact = gaussian(8, 8)
    comparison = diff(exact, [exact.round(1), exact])
    errors = exact.astype(np.float64) - exact.round(1)
    assert comparison.records()[0]["sqnr"] == pytest.approx(10 * np.log10((exact**2).sum() / (errors**2).sum()))
    assert re.search(r"actual 2 +exact", str(comparison))

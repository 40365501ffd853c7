"""`--eval-text` without calibration."""

import re

import pytest

from fewbits import export
from fewbits._cli import run
from tests.support import TINY_LLAMA
from tests.support.families import save_family
from tests.support.gguf_files import stored_in
from tests.support.language_models import SHORT, divergence, loaded, original, tokens_of


@pytest.mark.parametrize("samples", [2, 6])
def test_the_score_is_that_of_the_loaded_export(tmp_path, text, samples):
    written = export(TINY_LLAMA, "int4", tmp_path / "out", eval_text=text, samples=samples, seq_len=SHORT["seq_len"])
    tokens = tokens_of(TINY_LLAMA, text, count=samples)
    assert written.score.tokens == samples * SHORT["seq_len"] and "flatters" not in str(written)
    assert written.kl == pytest.approx(divergence(original(TINY_LLAMA), loaded(written.path), tokens), rel=0.02)


def test_scoring_changes_no_weight(tmp_path, text, capsys):
    command = ["quantize", str(TINY_LLAMA), "-f", "q4_k_m", "-o"]
    scoring = ["--eval-text", str(text), "--samples", "3", "--seq-len", "32"]
    assert run([*command, str(tmp_path / "scored.gguf"), *scoring]) == 0
    assert "Measured on 96 tokens" in capsys.readouterr().out
    assert run([*command, str(tmp_path / "plain.gguf")]) == 0
    assert stored_in(tmp_path / "scored.gguf") == stored_in(tmp_path / "plain.gguf")
    assert len(list(tmp_path.iterdir())) == 2


def test_the_forecast_counts_the_export_its_reference_and_their_logits(tmp_path, text, capsys):
    scoring = ["--eval-text", str(text), "--samples", "2", "--seq-len", "32"]
    assert run(["quantize", str(TINY_LLAMA), "-f", "q8_0", "-o", str(tmp_path / "out.gguf"), *scoring]) == 0
    files = (tmp_path / "out.gguf").stat().st_size + (TINY_LLAMA / "model.safetensors").stat().st_size
    megabytes = re.search(r"and (\S+) MB of disk", capsys.readouterr().err)[1]
    assert float(megabytes) == pytest.approx((files + 2 * 64 * 512) / 1e6, rel=0.03)


def test_a_conversion_is_scored_against_the_wider_original(tmp_path, text):
    source = save_family(tmp_path / "source", "llama")
    assert 1e-6 < export(source, "bf16", tmp_path / "out.gguf", eval_text=text, samples=2, seq_len=32).kl < 1e-2


def test_the_samples_apply_beside_calibration_too(tmp_path, text, other_text):
    options = {"text": text, "eval_text": other_text, "effort": "fast", "samples": 3, "seq_len": 32}
    assert export(TINY_LLAMA, "int8", tmp_path / "out", **options).score.tokens == 96

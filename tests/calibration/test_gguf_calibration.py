"""`quantize model.gguf --text`. Every KL here is llama.cpp's own, on text that calibration did not see."""

import gguf
import numpy as np
import pytest

from fewbits import export
from tests.support import TINY_LLAMA, output_of
from tests.support.converted_families import FAMILIES, converted
from tests.support.gguf_files import edited_gguf, save_t5, weights_in
from tests.support.llama_cpp import types_of

FEW = {"samples": 4, "seq_len": 64}
ENOUGH = {"samples": 8, "seq_len": 128}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return export(TINY_LLAMA, "bf16", tmp_path_factory.mktemp("tiny") / "tiny.gguf").path


def loss_of(written):
    return 1 - written.score.cosine if written.kl is None else written.kl


def gain(source, scheme, folder, text, other_text, **options):
    """The calibrated export, and its loss over that of plain rounding."""
    options = {"eval_text": other_text, **ENOUGH, **options}
    plain = export(source, scheme, folder / "plain.gguf", **options)
    calibrated = export(source, scheme, folder / "calibrated.gguf", text=text, effort="fast", **options)
    assert types_of(calibrated.path) == types_of(plain.path)
    return calibrated, loss_of(calibrated) / loss_of(plain)


@pytest.mark.quick_cases("lfm2", "bert")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gains(tmp_path, family, text, other_text):
    written, ratio = gain(converted(family), "q2_k", tmp_path, text, other_text, pure=True, exclude="token_embd*")
    assert ratio < 0.9 and written.loading.is_checked
    unreached = [note for note in written.notes if "no token reaches" in note]
    assert len(unreached) == FAMILIES[family].has_draft_layer
    assert all("nextn.eh_proj" in note and "blk.1." not in note for note in unreached)
    assert not any("simply multiply" in note for note in written.notes)


@pytest.mark.quick_cases("*_exps.weight")
@pytest.mark.parametrize("stacks", ["*_exps.weight", "*attn_[kv]_b.weight"])
def test_stacks_gain_by_themselves(tmp_path, stacks, text, other_text):
    _, ratio = gain(converted("deepseek-v3"), "q4_0", tmp_path, text, other_text, include=stacks)
    assert ratio < 0.9


@pytest.mark.slow
def test_an_encoder_and_its_decoder_gain(tmp_path, tiny, text, other_text):
    written, ratio = gain(save_t5(tmp_path / "t5.gguf", "t5", tiny), "q4_0", tmp_path, text, other_text)
    assert ratio < 0.9 and not any("no token reaches" in note for note in written.notes)


@pytest.mark.quick_cases("q4_0")
@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4"])
def test_it_is_about_as_good_as_from_the_folder(tmp_path, tiny, scheme, text, other_text):
    written, ratio = gain(tiny, scheme, tmp_path, text, other_text)
    options = {"text": text, "eval_text": other_text, "effort": "fast", **ENOUGH}
    from_folder = export(TINY_LLAMA, scheme, tmp_path / "folder.gguf", **options)
    assert ratio < 0.7 and written.kl < 1.15 * from_folder.kl


@pytest.mark.slow
def test_a_source_that_is_already_quantized_gains(tmp_path, tiny, text, other_text):
    source = export(tiny, "q8_0", tmp_path / "source.gguf").path
    assert gain(source, "q4_0", tmp_path, text, other_text)[1] < 0.7


def test_a_size_goes_where_it_is_measured_to_matter(tmp_path, tiny, text):
    # With this layer's output shut, none of its MLP matters, whatever such tensors usually cost.
    shut = {"blk.1.ffn_norm.weight": weights_in(tiny)["blk.1.ffn_norm.weight"] * 1e-3}
    source = edited_gguf(tiny, tmp_path / "source.gguf", shut)
    types = types_of(export(source, None, tmp_path / "out.gguf", bits=6.5, text=text, **FEW).path)
    for name in ("ffn_up", "ffn_gate", "ffn_down"):
        assert types[f"blk.1.{name}.weight"] in ("MXFP4", "IQ4_NL", "Q2_K")
        assert types[f"blk.0.{name}.weight"] not in ("MXFP4", "IQ4_NL", "Q2_K")


@pytest.mark.slow
def test_inputs_with_an_outlier_get_a_type_that_rounds_them_finely(tmp_path, text):
    """The model computes what it did, but one input of its first attention is a hundred times larger."""
    weights = weights_in(converted("glm4-moe"))
    names = [f"blk.0.attn_{part}.weight" for part in "qkv"]
    gains = np.ones(256, np.float32)
    gains[0] = 100
    changed = {name: weights[name] / gains for name in names}
    changed["blk.0.attn_norm.weight"] = weights["blk.0.attn_norm.weight"] * gains
    source = edited_gguf(converted("glm4-moe"), tmp_path / "source.gguf", changed)
    types = types_of(export(source, None, tmp_path / "out.gguf", bits=5.6, text=text, **FEW).path)
    assert {types[name] for name in names} <= {"Q5_0", "Q8_0"}
    assert types["blk.1.attn_output.weight"].endswith("_K")


@pytest.mark.slow
def test_an_expert_that_no_token_chooses_is_rounded_plainly_and_listed(tmp_path, text):
    bias = np.array([0, 0, 0, -100], np.float32)
    source = edited_gguf(converted("glm4-moe"), tmp_path / "source.gguf", {"blk.1.exp_probs_b.bias": bias})
    written = export(source, "q4_0", tmp_path / "out.gguf", text=text, **FEW)
    assert any("no token chose them: 1 expert of blk.1.ffn_gate_exps.weight" in note for note in written.notes)
    name = "blk.1.ffn_down_exps.weight"
    plain = export(source, "q4_0", tmp_path / "plain.gguf").path
    exact, ours, plainly = (weights_in(path)[name][3] for path in (source, written.path, plain))
    assert np.linalg.norm(ours - exact) < 1.02 * np.linalg.norm(plainly - exact)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "nemotron-h"])
def test_a_run_that_is_cut_off_goes_on_to_the_same_bytes(tmp_path, family, text, caplog):
    def run(name, progress=None):
        (tmp_path / name).mkdir(exist_ok=True)
        return export(converted(family), "q4_0", tmp_path / name / "out.gguf", text=text, progress=progress, **FEW)

    totals = []

    def cut_off(done, total):
        # By then Gemma 4 holds keys and values that later layers share.
        if done > 0.45 * total and list(tmp_path.glob("cut/.*/calibration-*/layers/checksums.json")):
            totals.append(total)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("cut", cut_off)
    reports = []
    resumed = run("cut", lambda done, total: reports.append(done / total) if total == totals[0] else None)
    assert any("Resuming the calibration" in note for note in resumed.notes) and reports[0] > 0.45
    assert resumed.path.read_bytes() == run("whole").path.read_bytes()
    assert [path.name for path in (tmp_path / "cut").iterdir()] == ["out.gguf"]


@pytest.mark.slow
def test_the_most_effort_on_its_own_text_needs_no_transformers(tmp_path, tiny):
    program = f"""
import sys, fewbits
written = fewbits.export({str(tiny)!r}, None, {str(tmp_path / "out.gguf")!r}, bits=5, text="auto", effort="max",
                         samples=2, seq_len=32)
print(written.kl < 0.2, written.adapters_fit, {{"torch", "transformers"}} & sys.modules.keys())
"""
    assert output_of(program) == "True True set()"
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields["fewbits.scored_in"].contents() == "llama.cpp"

"""A diff with a model whose channel scales were folded, as AWQ and SmoothQuant fold them."""

import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

from fewbits import diff, export
from fewbits._cli import run
from tests.support.families import load_family, logits_of, save_family
from tests.support.language_models import CT


def folded(source, folder, name, *, forgets=None):
    model, generator = load_family(source, name), torch.Generator().manual_seed(1)
    offset = name.startswith("gemma")

    def fold(maker, readers, repeats=1):
        scales = (torch.randn(len(maker.weight), generator=generator) / 2).exp()
        if maker.weight.ndim == 1:
            maker.weight.add_(offset).div_(scales).sub_(int(offset))
        else:
            maker.weight.div_(scales[:, None])
            if maker.bias is not None:
                maker.bias.div_(scales)
        for reader in (reader for reader in readers if reader is not (forgets and forgets(model))):
            reader.weight.mul_(scales.view(-1, 16).repeat_interleave(repeats, 0).flatten())

    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        fold(layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj])
        fold(
            layer.pre_feedforward_layernorm if offset else layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]
        )
        fold(attention.v_proj, [attention.o_proj], 2)
        fold(mlp.up_proj, [mlp.down_proj])
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_folded_scales_are_undone(tmp_path, name):
    source = save_family(tmp_path / "source", name)
    theirs = folded(source, tmp_path / "folded", name)
    torch.testing.assert_close(*(logits_of(load_family(f, name)) for f in (source, theirs)), atol=1e-4, rtol=0)
    report = diff(source, export(theirs, "int8", tmp_path / "out", target=CT).path)
    assert all(row["exact"] or row["sqnr"] > 35 for row in report.rows) and "were undone" in report.notes[-1]


def test_a_scale_that_was_folded_on_one_side_only_still_fails_the_gate(tmp_path, capsys):
    source = save_family(tmp_path / "source", "llama")
    theirs = folded(source, tmp_path / "folded", "llama", forgets=lambda model: model.model.layers[1].self_attn.v_proj)
    assert run(["diff", str(source), str(theirs), "--min-sqnr", "30"]) == 1
    assert "model.layers.1.self_attn.v_proj" in capsys.readouterr().err


def test_a_norm_that_was_only_changed_is_shown_as_it_is(tmp_path):
    model = load_family(source := save_family(tmp_path / "source", "llama"), "llama")
    model.model.layers[0].input_layernorm.weight.mul_(2)
    model.save_pretrained(tmp_path / "changed")
    report = diff(source, tmp_path / "changed")
    assert [row["name"] for row in report.rows if not row["exact"]] == ["model.layers.0.input_layernorm.weight"]
    assert "SQNR means nothing" in report.notes[-1]


def test_an_executor_undoes_them_too(tmp_path):
    class Pickling(ProcessPoolExecutor):
        def submit(self, task):
            return threads.submit(pickle.loads(pickle.dumps(task)))

    theirs = folded(source := save_family(tmp_path / "source", "llama"), tmp_path / "folded", "llama")
    with ThreadPoolExecutor(1) as threads, Pickling(1) as executor:
        assert diff(source, theirs, executor=executor).rows == diff(source, theirs).rows

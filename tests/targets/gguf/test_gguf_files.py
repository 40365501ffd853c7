"""What a GGUF export says of itself, and what it copies from a GGUF source."""

import gguf
import numpy as np
import pytest

from fewbits import Plan, export
from tests.support import gaussian
from tests.support.ggml_encoder import ggml_encoded
from tests.support.gguf_files import Type, decibels, layers_of, save_gguf, stored_in, weights_in
from tests.support.llama_cpp import fields_of

LAYERS = layers_of(2)


@pytest.mark.parametrize("dataset", ["/home/alice/notes/wiki.txt", r"C:\Users\alice\wiki.txt", "../alice/wiki.txt/"])
def test_an_imatrix_and_its_data_set_are_named_without_their_folders(tmp_path, dataset):
    (tmp_path / "alice").mkdir()
    entries = {"blk.0.attn_q.weight.in_sum2": np.ones((1, 256), "f4"), "blk.0.attn_q.weight.counts": np.ones(1, "f4")}
    imatrix = save_gguf(tmp_path / "alice" / "i.gguf", entries, {"imatrix.datasets": [dataset]})
    path = export(save_gguf(tmp_path / "m.gguf", LAYERS), "q4_0", tmp_path / "out.gguf", imatrix=imatrix).path
    fields = fields_of(path)
    assert (fields["quantize.imatrix.file"], fields["quantize.imatrix.dataset"]) == ("i.gguf", "wiki.txt")
    assert b"alice" not in path.read_bytes()


def test_local_paths_in_a_sources_keys_are_cut_to_their_names(tmp_path):
    paths = {
        "general.name": ("/home/alice/Phi-3 runs/last", "last (Phi-3)"),
        "general.description": ("Tuned on /home/alice/a.txt and /Users/alice/b.txt.", "Tuned on a.txt and b.txt."),
        "general.source.url": ("file:///home/alice/base", "base"),
        "general.base_model.0.name": ("Home/alice/my Models/base", "base"),
        "general.base_model.0.repo_url": ("https://huggingface.co//home/alice/my-models/base", None),
        "general.datasets": (["org/set", r"D:\alice\set"], ["org/set", "set"]),
        "training.checkpoint": ("runs/alice/step-9", "step-9"),
        "quantize.imatrix.dataset": ("/home/alice/wiki.txt", None),
    }
    others = {
        "general.base_model.1.repo_url": "https://huggingface.co/org/model",
        "general.license.link": "https://example.org/a/b/LICENSE",
        "general.author": "A / B, and/or C",
        "general.finetune": "org/model",
        "tokenizer.chat_template": "/no_think </s> /a/b",
    }
    source = save_gguf(tmp_path / "m.gguf", LAYERS, {key: before for key, (before, _) in paths.items()} | others)
    path = export(source, "q4_0", tmp_path / "out.gguf").path
    expected = {key: after for key, (_, after) in paths.items()} | others
    assert {key: fields_of(path).get(key) for key in expected} == expected
    assert b"alice" not in path.read_bytes()


@pytest.mark.parametrize(
    ("architecture", "keys", "advice"),
    [
        ("llama", {"tokenizer.ggml.model": "gpt2"}, "llama-server -m"),
        ("bert", {"tokenizer.ggml.model": "bert", "bert.pooling_type": 1}, "llama-server --embeddings -m"),
        ("qwen3", {"tokenizer.ggml.model": "gpt2", "qwen3.pooling_type": 4}, "llama-server --rerank -m"),
        ("llama", {}, "no tokenizer"),
        ("clip", {}, "--mmproj"),
        ("eagle3", {"tokenizer.ggml.model": "gpt2"}, "--model-draft"),
    ],
)
def test_only_a_language_model_is_offered_to_llama_server(tmp_path, architecture, keys, advice):
    summary = str(export(save_gguf(tmp_path / "m.gguf", LAYERS, keys, architecture), "q4_0", tmp_path / "out.gguf"))
    assert advice in summary
    assert ("llama-server -m" in summary) == (advice == "llama-server -m")


@pytest.mark.parametrize(
    ("schemes", "label"),
    [
        (["int8", "int8", "mxfp4", "iq4_nl", "q4_0", "q3_k"], "Q5_K_M"),  # 5.6 bits, and Q8_0 is the commonest.
        (["q2_k", "q2_k", "q2_k", "q6_k", "q5_k", "q3_k"], "Q3_K_M"),
        (["iq4_nl", "iq4_nl", "iq4_nl", "q4_0", "mxfp4", None], "IQ4_NL"),
    ],
)
def test_a_mix_is_labelled_by_its_bits(tmp_path, schemes, label):
    plan = Plan(schemes=dict(zip(LAYERS, schemes, strict=True)))
    path = export(save_gguf(tmp_path / "m.gguf", LAYERS), plan, tmp_path / "out.gguf").path
    assert gguf.LlamaFileType(fields_of(path)["general.file_type"]).name == f"MOSTLY_{label}"


@pytest.mark.parametrize("name", ["m-00001-of-00002.gguf", "m-00002-of-00001.gguf"])
def test_the_name_of_a_part_is_refused_before_the_work(tmp_path, name):
    source = save_gguf(tmp_path / "m.gguf", LAYERS)
    with pytest.raises(ValueError, match="one part of a split GGUF"):
        export(source, "q4_0", tmp_path / name, progress=lambda done, total: pytest.fail("the work began"))


@pytest.mark.parametrize("scheme", ["q4_0", "f16", "q4_k_m"])
def test_a_scalar_is_copied(tmp_path, scheme):
    source = save_gguf(tmp_path / "m.gguf", LAYERS | {"blk.0.gain.weight": np.array(2, np.float32)})
    written = stored_in(export(source, scheme, tmp_path / "out.gguf").path)
    assert written["blk.0.gain.weight"] == ("F32", np.float32(2).tobytes())


def quantized_source(path):
    """Its layer 2 is quantized, in types that fewbits cannot encode and with tensor scales."""

    def encoded(name, *shape):
        records = ggml_encoded(gaussian(*shape).reshape(-1, shape[-1]), name)
        return records.reshape(*shape[:-1], -1), Type[name]

    layer = {
        "attn_q.weight": encoded("IQ3_S", 8, 256),
        "attn_k.weight": encoded("TQ2_0", 8, 256),
        "attn_v.weight": encoded("Q4_K", 8, 256),
        "attn_v.scale": np.float32([3]),
        "attn_output.weight": encoded("NVFP4", 8, 256),
        "attn_output.scale": np.float32([0.01]),
        "attn_output.input_scale": np.float32([0.5]),
        "ffn_up_exps.weight": encoded("NVFP4", 3, 8, 256),
        "ffn_up_exps.scale": np.float32([0.01, 0.02, 1e-8]),
        "ffn_gate_inp_shexp.weight": encoded("Q8_0", 256),
    }
    return save_gguf(path, LAYERS | {f"blk.2.{name}": tensor for name, tensor in layer.items()})


@pytest.mark.parametrize("scheme", ["q4_0", "f16", "q4_k_m"])
def test_a_quantized_tensor_that_is_kept_is_copied_with_its_scales(tmp_path, scheme):
    source = quantized_source(tmp_path / "m.gguf")
    written = export(source, scheme, tmp_path / "out.gguf", exclude="blk.2.*")
    before, after = (
        {name: tensor for name, tensor in stored_in(path).items() if name.startswith("blk.2.")}
        for path in (source, written.path)
    )
    assert after == before
    assert written.nbytes == written.path.stat().st_size


def test_nvfp4_is_copied_where_it_is_wanted_and_loses_its_scales_where_not(tmp_path):
    source = quantized_source(tmp_path / "m.gguf")
    names = ["blk.2.attn_output.weight", "blk.2.ffn_up_exps.weight"]
    assert stored_in(export(source, "nvfp4", tmp_path / "same.gguf", include=names).path) == stored_in(source)
    other = export(source, "q8_0", tmp_path / "other.gguf", include=names).path
    assert [name for name in stored_in(other) if name.endswith("scale")] == ["blk.2.attn_v.scale"]
    assert all(decibels(weights_in(source)[name], weights_in(other)[name]) > 40 for name in names)


@pytest.mark.parametrize("wanted", [{"scheme_or_plan": "int8"}, {"bits": 6}, {"size": "1MB"}])
def test_a_gguf_does_not_become_a_folder(tmp_path, wanted):
    source = save_gguf(tmp_path / "m.gguf", LAYERS)
    with pytest.raises(ValueError, match=r"is a GGUF.* Give an output that ends in \.gguf"):
        export(source, path=tmp_path / "out", **wanted)
    assert [*tmp_path.iterdir()] == [source]

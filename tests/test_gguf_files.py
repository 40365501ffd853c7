"""What a GGUF export says of itself, and what it copies from a GGUF source."""

import numpy as np
import pytest

from fewbits import export
from gguf_files import layers_of, save_gguf
from llama_cpp import fields_of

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
        "general.name": ("/home/alice/Phi-3 runs/last", "Phi-3 last"),
        "general.description": ("Tuned on /home/alice/a.txt and ~/alice/b.txt.", "Tuned on a.txt and b.txt."),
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

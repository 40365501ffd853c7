"""An export, or a run on text, takes a whole model with its side files, or refuses and names the file."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fewbits import analyze, export
from fewbits._cli import run
from tests.support import TINY_LLAMA
from tests.support.language_models import CT, loaded, original
from tests.support.model_folders import NOT_SIDE_FILES, SIDE_FILES, files_in, write_files

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 499723\n"
WEB_PAGE = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
#: A SentencePiece protobuf: pieces, one with a two-byte length, then the trainer's and the normalizer's settings.
SENTENCEPIECE = b"\n\x07\n\x05<unk>" + b"\n\x83\x01\n\x80\x01" + b"a" * 128 + b"\x12\x02\x18\x02" + b"\x1a\x02\x18\x01"
Q = "model.layers.0.self_attn.q_proj"
LORA = {f"{Q}.lora_A.weight": torch.ones(32, 128), f"{Q}.lora_B.weight": torch.ones(128, 32)}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY_LLAMA, tmp_path / "model")


@pytest.fixture
def refusal(tmp_path, text, capsys):
    """The one line with which both exports and a run on text refuse a source."""

    def refusal(source):
        quantize = ["quantize", source, "-f", "mxfp4", "-o", tmp_path / "out", "--target"]
        for command in ([*quantize, CT], [*quantize, "gguf"], ["analyze", source, "--text", text]):
            assert run([*map(str, command)]) == 2
        lines = capsys.readouterr().err.splitlines()
        assert lines == lines[:1] * 3 and not (tmp_path / "out").exists()
        return lines[0]

    return refusal


@pytest.fixture
def sharded(tmp_path):
    original(TINY_LLAMA).save_pretrained(tmp_path / "sharded", max_shard_size="1MB")
    return tmp_path / "sharded"


def test_side_files_are_copied_unchanged_and_nothing_else(model, tmp_path):
    write_files(model, SIDE_FILES | NOT_SIDE_FILES | {"tokenizer.model": SENTENCEPIECE, "vocab.txt": b"<pad>\n<s>\n"})
    expected = {name: content for name, content in files_in(model).items() if name not in NOT_SIDE_FILES}
    written = export(model, "int8", model / "out", target=CT)
    rewritten = dict.fromkeys(["README.md", "config.json", "model.safetensors"])
    assert files_in(written.path) | rewritten == expected | rewritten
    copied, left = (next(note for note in written.notes if note.startswith(word)) for word in ("Copied", "Not copied"))
    assert "2_Dense/config.json" in copied and "hf_token.txt" not in copied
    assert "hf_token.txt" in left and "1_Pooling/notes.txt" in left and "checkpoint-500/," in left


def test_weights_among_a_users_other_files_take_none_of_them(tmp_path):
    folder = write_files(tmp_path / "downloads", {"taxes.txt": b"private", "broken.json": b"{"})
    shutil.copy(TINY_LLAMA / "model.safetensors", folder)
    written = export(folder / "model.safetensors", "int8", tmp_path / "out", target=CT).path
    assert files_in(written).keys() == {"README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_gives_an_export_that_loads(model, tmp_path, encoding):
    for path in model.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    written = export(model, "int8", tmp_path / "out", target=CT).path
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(f)("a class").input_ids for f in (written, TINY_LLAMA))
    assert ours == theirs and loaded(written) and transformers.GenerationConfig.from_pretrained(written)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"model_type": "llama",}', "not valid JSON"),
        ("config.json", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", b'{"version": "1.0", "added_tok', "not valid JSON"),
        ("tokenizer_config.json", WEB_PAGE, "web page"),
        ("tokenizer_config.json", b"[]", "not a JSON object"),
        ("generation_config.json", b"", "not valid JSON"),
        ("tokenizer.model", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.model", WEB_PAGE, "web page"),
        ("tokenizer.model", b"", "empty"),
        *(("tokenizer.model", SENTENCEPIECE[:length], "cut short") for length in (9, 10, 11, 50, -1)),
        ("chat_template.jinja", "{{ é }}".encode("cp1252"), "not UTF-8"),
        ("modeling_custom.py", WEB_PAGE, "web page"),
        ("modules.json", b"[{},]", "not valid JSON"),
        ("2_Dense/model.safetensors", SIDE_FILES["2_Dense/model.safetensors"][:-1], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_damaged_side_file(model, refusal, name, content, cause):
    line = refusal(write_files(model, SIDE_FILES | {name: content}))
    assert name in line and cause in line
    assert analyze(model, "mxfp4").rows


def test_a_broken_link_to_the_tokenizer(model, refusal):
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.json").symlink_to("gone")
    assert "tokenizer.json" in refusal(model)


def test_one_shard_is_analyzed_but_is_not_a_model(sharded, refusal):
    shard = min(sharded.glob("*.safetensors"))
    assert analyze(shard, "mxfp4").rows and f"{shard.name} is only one of" in refusal(shard)
    index = sharded / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, "model.safetensors"))
    assert "model.safetensors is only one of" in refusal(shard.rename(sharded / "model.safetensors"))


def test_shards_beside_a_single_file_are_ambiguous(sharded, refusal):
    shutil.copy(TINY_LLAMA / "model.safetensors", sharded)
    assert "Remove whichever is stale" in refusal(sharded)


def test_a_tensor_that_the_index_omits_is_exported(sharded, tmp_path):
    index = json.loads((sharded / "model.safetensors.index.json").read_text())
    del index["weight_map"]["model.norm.weight"]
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    written = export(sharded, "int8", tmp_path / "out", target=CT).path
    assert torch.equal(loaded(written).model.norm.weight, original(sharded).model.norm.weight)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin", "renamed.safetensors"])
@pytest.mark.parametrize("prefix", ["base_model.model.", ""])
def test_an_adapter_without_its_base(tmp_path, refusal, name, prefix):
    folder = write_files(tmp_path / "lora", {"adapter_config.json": b"{}", "training_args.bin": b"not wanted"})
    (torch.save if name.endswith(".bin") else save_file)({prefix + key: x for key, x in LORA.items()}, folder / name)
    for source in (folder, folder / name):
        line = refusal(source)
        assert "PEFT adapter" in line and "merge_and_unload" in line and analyze(source, "mxfp4").rows


def test_an_adapter_beside_a_model_is_ambiguous_but_its_leftover_config_is_not(model, refusal, tmp_path):
    save_file(LORA, write_files(model, {"adapter_config.json": b"{}"}) / "adapter_model.safetensors")
    assert "both a model and an adapter" in refusal(model)
    (model / "adapter_model.safetensors").unlink()
    assert "adapter_config.json" not in files_in(export(model, "int8", tmp_path / "out", target=CT).path)


def test_an_adapter_inside_the_weights_is_not_merged_yet(model, refusal):
    save_file(load_file(TINY_LLAMA / "model.safetensors") | LORA, model / "model.safetensors")
    assert "merge_and_unload" in refusal(model)

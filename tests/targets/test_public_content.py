"""What is public stays as it was written, and what is private goes, wherever the command is run from."""

import json

import pytest

from fewbits import export
from fewbits._checkpoints.local_paths import settings_without_paths
from tests.support.gguf_files import layers_of, save_gguf
from tests.support.language_models import edit_json, edited_llama
from tests.support.llama_cpp import fields_of
from tests.support.model_folders import files_in

TOKEN = "hf_" + "s3cr3tAb" * 4 + "cd"
FRONT = "base_model: Qwen/Qwen3-0.6B\ndatasets: [allenai/c4/en, data/acme/train.jsonl]\ndoi: 10.57967/hf/1234\n"
TEXT = """See https://huggingface.co/Qwen/Qwen3-0.6B and data/acme/train.jsonl.
docker run -v $HF_HOME:/root/.cache/huggingface -v ${PWD}/home/x:/root/.ollama -v ~/.cache:/home/user/.cache image
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    (tmp_path / "Qwen" / "Qwen3-0.6B").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    source = edited_llama(tmp_path / "source")
    (source / "README.md").write_text(f"---\n{FRONT}---\n{TEXT}-v /home/alice/hub:/root/.cache/huggingface/hub.\n")
    return source


def test_a_card_keeps_its_ids_addresses_and_commands(source):
    card = (export(source, "int8", "out").path / "README.md").read_text()
    assert "datasets: [allenai/c4/en]\ndoi: 10.57967/hf/1234\n" in card
    assert card.endswith(f"{TEXT}-v hub:/root/.cache/huggingface/hub.\n")


def test_a_gguf_keeps_the_cards_ids(source):
    fields = fields_of(export(source, "q8_0", "out.gguf").path)
    assert fields["general.base_model.0.repo_url"] == "https://huggingface.co/Qwen/Qwen3-0.6B"
    assert fields["general.dataset.0.repo_url"] == "https://huggingface.co/allenai/c4/en"


@pytest.mark.parametrize("output", ["out", "out.gguf"])
def test_neither_an_origin_nor_an_access_token_is_published(source, output):
    origin = "clients/acme-merger"
    edit_json(source / "config.json", _name_or_path=origin, tower={"_name_or_path": origin}, url=f"x:{TOKEN}@host")
    edit_json(source / "tokenizer_config.json", name_or_path=origin)
    front = f"description: Use {TOKEN}\nlicense: {TOKEN}\nwidget: [{{text: {TOKEN}}}]\n"
    (source / "README.md").write_text(f'---\n{front}---\nlogin(token="{TOKEN}")\n')
    path = export(source, "mxfp4", output).path
    content = b"".join(files_in(path).values()) if path.is_dir() else path.read_bytes()
    assert b"s3cr3t" not in content
    assert b"acme" not in content
    assert b"Use hf_REDACTED" in content
    if path.is_dir():
        assert json.loads((path / "config.json").read_text())["url"] == "x:hf_REDACTED@host"


def test_a_gguf_source_loses_its_access_tokens_only(tmp_path):
    public = {
        "general.doi": "10.57967/hf/1234",
        "general.datasets": ["allenai/c4/en"],
        "general.dataset.0.name": "Fineweb/sample 10BT",
        "general.dataset.0.repo_url": "https://huggingface.co/org/fineweb/sample-10BT",
    }
    private = {"general.license": TOKEN, "general.tags": [TOKEN], "general.dataset.1.name": "Data/s3cr3t/my Set"}
    source = save_gguf(tmp_path / "m.gguf", layers_of(2), public | private)
    path = export(source, "q4_0", tmp_path / "out.gguf").path
    assert fields_of(path).items() >= public.items()
    assert b"s3cr3t" not in path.read_bytes()


def test_a_models_own_code_still_finds_its_parts():
    parts = {"text_config": {"_name_or_path": "mistralai/Mistral-7B-v0.1"}, "audio": {"_name_or_path": "/home/me/a"}}
    public = settings_without_paths({"auto_map": {}, "_name_or_path": "clients/acme", **parts})
    assert public == {"auto_map": {}, "text_config": parts["text_config"], "audio": {}}

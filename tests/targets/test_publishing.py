"""An export is uploaded as it is, so it holds nothing private and is a whole model."""

import json
import os
import re
import shutil
import struct
from pathlib import Path

import gguf
import pytest
import transformers
import yaml
from safetensors.torch import load_file, save_file

from fewbits import export
from fewbits._cli import run
from tests.support import TINY_LLAMA
from tests.support.families import save_family
from tests.support.language_models import edit_json, edited_llama
from tests.support.model_folders import files_in, write_files

QUICK = {"effort": "fast", "samples": 2, "seq_len": 16}
SECRET = b"hf_s3cr3t"
LATIN_1 = os.fsdecode(b"caf\xe9")
#: As transformers' Trainer and peft write it.
TRAINED_CARD = """---
license: mit
base_model: {work}/base
datasets: [{work}/data, org/public]
tags:
- base_model:adapter:{work}/base
model-index: [{{name: {work}/run, results: []}}]
---
A fine-tuned version of [{work}/base](https://huggingface.co/{work}/base), logged to /home/alice/logs/run.txt.
Its notes are in {work}/notes.md. Ask it at /v1/chat/completions.
"""


def write_imatrix(path, dataset):
    name = b"blk.0.attn_q.weight"
    entry = struct.pack("<i", len(name)) + name + struct.pack("<ii128f", 1, 128, *[1] * 128)
    path.write_bytes(struct.pack("<i", 1) + entry + struct.pack("<ii", 1, len(dataset)) + dataset)
    return path


def contents_of(written):
    return files_in(written.path) if written.path.is_dir() else {"": written.path.read_bytes()}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(TINY_LLAMA, tmp_path / "client-x" / "model")


@pytest.mark.each_value
@pytest.mark.parametrize("output", ["out", "out.gguf"])
@pytest.mark.parametrize("option", ["text", "imatrix"])
def test_no_byte_of_an_export_gives_away_a_secret_or_a_path(model, tmp_path, text, output, option):
    work = model.parent
    private = ["hf_token.txt", "secrets.yaml", "id_rsa", "train.json", "nohup.out", "data/rows.txt", "train.py"]
    write_files(model, dict.fromkeys(private, SECRET))
    (model / "COPYING").symlink_to(write_files(tmp_path, {"outside.txt": SECRET}) / "outside.txt")
    (model / "README.md").write_text(TRAINED_CARD.format(work=work))
    tower = {"_name_or_path": f"{work}/tower", "checkpoints": [f"{work}/a"]}
    edit_json(model / "config.json", _name_or_path=f"{work}/base", tower=tower, teacher="C:\\client-x\\teacher")
    edit_json(model / "tokenizer_config.json", name_or_path="../client-x/base", vocab_file=f"{work}/vocab.json")
    edit_json(model / "generation_config.json", _name_or_path="runs/client-x/last", note=f"see {work}/a")
    edit_json(model / "tokenizer_config.json", use_auth_token=SECRET.decode() + "x" * 28)
    # Each under a name that is otherwise copied.
    if option == "text":
        for name in ("LICENSE.txt", "dict.txt"):
            (model / name).write_bytes(SECRET + text.read_bytes())
        options = {"text": model / "LICENSE.txt", "eval_text": model / "dict.txt", **QUICK}
    else:
        options = {"imatrix": write_imatrix(model / "NOTICE", bytes(work / "corpus.txt"))}

    written = export(model, "mxfp4", tmp_path / output, **options)
    contents = contents_of(written)
    for name, content in contents.items():
        assert not re.search(b"s3cr3t|client-x|alice|" + re.escape(tmp_path.name.encode()), content), name
    assert written.nbytes == sum(map(len, contents.values()))
    if output == "out":
        assert contents.keys() == files_in(TINY_LLAMA).keys() | {"README.md"}
        assert b"org/public" in contents["README.md"] and b" /v1/chat/completions" in contents["README.md"]
        assert transformers.AutoTokenizer.from_pretrained(written.path)("a class").input_ids


def test_a_card_that_was_the_text_is_not_repeated(model, tmp_path, text):
    (model / "README.md").write_bytes(b"---\nlicense: mit\n---\n" + SECRET + text.read_bytes())
    card = contents_of(export(model, "mxfp4", tmp_path / "out", text=model / "README.md", **QUICK))["README.md"]
    assert b"license: mit" in card and SECRET not in card


def test_settings_that_only_look_like_paths_stay(model, tmp_path):
    kept = {"base_model": "org/base", "id2label": {"0": "/m/09x0r"}, "homepage": "https://example.org/a/b"}
    cached = {"mm_vision_tower": "/data/hub/models--org--clip/snapshots/c0ffee"}
    edit_json(model / "config.json", **kept, **cached)
    edit_json(model / "generation_config.json", stop_strings=["./", "/a/b"])
    contents = contents_of(export(model, "mxfp4", tmp_path / "out"))
    assert json.loads(contents["config.json"]).items() >= (kept | {"mm_vision_tower": "org/clip"}).items()
    assert contents["generation_config.json"] == (model / "generation_config.json").read_bytes()


def test_front_matter_keeps_its_spelling(model, tmp_path):
    lines = ["language: [en, no]", "version: 1.10", "code: 010", "released: 2024-01-02", "empty:", "quoted: 'no'"]
    (model / "README.md").write_text("\n".join(["---", *lines, "tags: [on, 3.10]", "---", "Text"]))
    front = contents_of(export(model, "mxfp4", tmp_path / "out"))["README.md"].decode().split("---\n")[1]
    assert front.splitlines()[: len(lines)] == lines
    assert yaml.load(front, yaml.BaseLoader)["tags"] == ["on", "3.10", "compressed-tensors", "fewbits"]


def test_every_file_that_one_of_transformers_tokenizers_reads_is_copied(model, tmp_path):
    names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"):
        for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text(encoding="utf-8"), re.DOTALL):
            names.update(re.findall(r':\s*"([^"]+)"', table))
    write_files(model, {name: b"{}" for name in names if not (model / name).exists()})
    assert len(names) > 20 and names <= contents_of(export(model, "mxfp4", tmp_path / "out")).keys()


def test_links_to_a_models_own_files_are_followed(model, tmp_path):
    write_files(model, {"LICENSE": b"MIT"})
    (links := tmp_path / "links").mkdir()
    for path in model.iterdir():
        (links / path.name).symlink_to(path)
    (links / "NOTICE").symlink_to(write_files(links, {"legal/NOTICE.md": b"Ours"}) / "legal/NOTICE.md")
    assert {"LICENSE", "NOTICE", "tokenizer.json"} <= contents_of(export(links, "mxfp4", tmp_path / "out")).keys()


@pytest.mark.parametrize("target", ["../outside.txt", "hf_token.txt"])
def test_a_needed_file_that_is_a_link_to_something_else_is_refused(model, tmp_path, target):
    (model / target).write_bytes(SECRET)
    (model / "vocab.txt").symlink_to(target)
    with pytest.raises(ValueError, match=r"vocab\.txt is a link to .*put a copy"):
        export(model, "mxfp4", tmp_path / "out")


@pytest.mark.parametrize("output", ["out", "out.gguf"])
@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("llama", "model.layers.1.mlp.up_proj"),
        ("llama", "model.layers.1."),
        ("llama", "model.norm"),
        ("llama", "lm_head"),
        ("qwen3_moe", "model.layers.0.mlp.experts.2.down_proj"),
    ],
)
def test_a_source_that_lacks_a_weight_is_refused(tmp_path, family, lost, output):
    path = save_family(tmp_path / "source", family) / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if not k.startswith(lost)}, path, {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks|the checkpoint has"):
        export(path.parent, "mxfp4", tmp_path / output)


def test_a_gguf_that_lacks_a_projection_is_refused(tmp_path):
    path = export(TINY_LLAMA, "bf16", tmp_path / "source.gguf").path
    path.write_bytes(path.read_bytes().replace(b"blk.1.ffn_up.weight", b"blk.1.ffn_up.unread"))
    with pytest.raises(ValueError, match=r"lacks blk\.1\.ffn_up\.weight"):
        export(path, "q8_0", tmp_path / "out.gguf")


def test_no_server_is_offered_without_a_tokenizer(model, tmp_path):
    (model / "tokenizer.json").unlink()
    summary = str(export(model, "mxfp4", tmp_path / "out"))
    assert "vllm serve" not in summary and "no tokenizer" in summary


def test_the_recipe_for_an_adapter_gives_a_model_that_can_be_served(tmp_path):
    import peft

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(TINY_LLAMA)

    peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match="PEFT adapter") as refusal:
        export(tmp_path / "lora", "mxfp4", tmp_path / "out")
    classes = {"PeftModel": peft.PeftModel, "AutoTokenizer": transformers.AutoTokenizer}
    given = {"base": base(), "adapter": tmp_path / "lora", "folder": tmp_path / "merged"}
    exec(str(refusal.value).partition("first: ")[2], classes | given)
    assert "vllm serve" in str(export(tmp_path / "merged", "mxfp4", tmp_path / "out"))


def test_names_in_latin_1(tmp_path, text, capsys):
    source = edited_llama(tmp_path / "source").rename(tmp_path / LATIN_1)
    copy = shutil.copy(text, source / f"{LATIN_1}.txt")
    folder = export(source, "mxfp4", tmp_path / "out", text=copy, **QUICK)
    assert "--text 'caf" in (folder.path / "README.md").read_text(encoding="utf-8") and str(folder).encode()

    imatrix = write_imatrix(tmp_path / f"{LATIN_1}.dat", b"caf\xe9.txt")
    fields = gguf.GGUFReader(export(source, "q8_0", tmp_path / f"{LATIN_1}.gguf", imatrix=imatrix).path).fields
    for key in ("general.name", "fewbits.recipe", "quantize.imatrix.file"):
        assert "caf" in fields[key].contents().lower()

    assert run(["quantize", str(TINY_LLAMA), "-f", "mxfp4", "-o", str(tmp_path / f"{LATIN_1}-out")]) == 2
    assert "is not UTF-8" in capsys.readouterr().err

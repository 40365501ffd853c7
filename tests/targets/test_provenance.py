"""What an export says of itself, as the hub's own library and gguf-py read it."""

import shlex
import shutil

import gguf
import pytest
from huggingface_hub import ModelCard

import fewbits
from fewbits import export
from fewbits._cli import run
from tests.support import TINY_LLAMA
from tests.support.language_models import edited_llama

CARD = """---
license: other
license_name: our-terms
language: [fr]
base_model: someone/earlier
model-index: [{name: scores, results: []}]
---
# Modèle

---

Its own words.
"""


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    return {name.removeprefix("fewbits."): field.contents() for name, field in fields.items() if "fewbits." in name}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_originals_card_is_kept_below_ours(tmp_path, encoding, newline):
    (edited_llama(tmp_path / "source") / "README.md").write_text(CARD, encoding, newline=newline)
    written = export(tmp_path / "source", "nvfp4", tmp_path / "out")
    card = ModelCard.load(written.path / "README.md")
    inherited = {"license": "other", "license_name": "our-terms", "language": ["fr"]}
    assert card.data.to_dict() == inherited | {
        "base_model_relation": "quantized",
        "tags": ["compressed-tensors", "fewbits"],
    }
    ours, _, theirs = card.text.partition("## The original model's card\n\n")
    assert theirs == CARD[CARD.index("# Mod") :] and str(tmp_path) not in ours
    assert f"fewbits {fewbits.__version__}" in ours and f"| {written.overall_bits:.2f} |" in ours
    assert written.nbytes == sum(file.stat().st_size for file in written.path.iterdir())


@pytest.mark.parametrize(
    ("content", "note"),
    [(b"---\nlicense: mit\n---\nMod\xe8le", "is not UTF-8, so"), (b"---\nlicense: mit\n[\n---\n", "front matter")],
)
def test_a_card_that_cannot_be_read_is_named(tmp_path, content, note):
    (edited_llama(tmp_path / "source") / "README.md").write_bytes(content)
    written = export(tmp_path / "source", "nvfp4", tmp_path / "out")
    assert note in " ".join(written.notes) and b"license: mit" in (written.path / "README.md").read_bytes()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_the_recipe_makes_the_same_export_and_the_figures_are_the_summarys(tmp_path, monkeypatch, text, name):
    source, copy = edited_llama(tmp_path / "my model"), shutil.copy(text, tmp_path / "a `b` | c.txt")
    options = {"effort": "fast", "samples": 4, "seq_len": 32, "exclude": ["*.0.*", "*.1.*"], "seed": 3}
    written = export(source, "mxfp4", tmp_path / name, text=copy, **options)
    if name == "out":
        card = (written.path / "README.md").read_text()
        recipe = card.split("```\n")[1]
        assert f"| {written.kl:.4g} |" in card and "| `a _b_ _ c.txt, held back from calibration` |" in card
        assert "flatters the KL" in card
    else:
        recipe = (keys := keys_of(written.path))["recipe"]
        assert "flatters the KL" in keys["caveat"]
        assert (keys["version"], keys["kl"], keys["perplexity"]) == (
            fewbits.__version__,
            written.kl,
            written.score.perplexity,
        )
    monkeypatch.chdir(tmp_path)
    assert run(shlex.split(recipe)[1:]) == 0
    first, second = (path / "model.safetensors" if path.is_dir() else path for path in (written.path, tmp_path / "OUT"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_the_longest_recipe_and_names_fit_their_room(tmp_path, text, name):
    copy, globs = shutil.copy(text, tmp_path / ("é" * 120)), [f"[m{'層' * 50}{number}]odel.norm" for number in range(9)]
    written = export(
        TINY_LLAMA, "mxfp4", tmp_path / name, text=copy, effort="max", samples=2, seq_len=32, exclude=globs
    )
    files = written.path.iterdir() if name == "out" else [written.path]
    assert written.nbytes == sum(file.stat().st_size for file in files)


def test_a_gguf_that_is_quantized_again_says_only_how_it_was_last_made(tmp_path):
    first = export(TINY_LLAMA, "bf16", tmp_path / "first.gguf").path
    recipe = keys_of(export(first, "q8_0", tmp_path / "second.gguf").path)["recipe"]
    assert recipe.startswith("fewbits quantize first.gguf -f q8_0")

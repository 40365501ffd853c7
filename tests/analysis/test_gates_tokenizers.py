"""`diff` as a gate on two folders' tokenizers, special ids and chat templates."""

import json
from unittest import mock

import pytest
import transformers

from fewbits import diff
from fewbits._cli import run
from tests.checkpoints.test_hub import REPOSITORIES, hub  # noqa: F401
from tests.support import TINY_LLAMA, output_of
from tests.support.language_models import edit_json, edited_llama

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
TEXT = "The object  is called when 12345 of its attributes are assigned.\n"


def failures(reference, actual, **options):
    differences = diff(reference, actual, **options).differences
    return {entry["name"] for entry in differences if entry["status"] in ("differs", "not compared")}


def edit_tokenizer(folder, change):
    described = json.loads((folder / "tokenizer.json").read_text())
    change(described)
    (folder / "tokenizer.json").write_text(json.dumps(described))


def swap_two_tokens(described):
    ids = described["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]


def drop_merges(described):
    del described["model"]["merges"][20:]


def add_a_space(described):
    described["pre_tokenizer"]["add_prefix_space"] = True


def lower_the_case(described):
    described["normalizer"] = {"type": "Lowercase"}


def drop_the_decoder(described):
    described["decoder"] = None


def add_a_first_token(described):
    token = "<|endoftext|>"
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {token: {"id": token, "ids": [0], "tokens": [token]}}
    described["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [],
        "special_tokens": special,
    }


def round_trip(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT).input_ids
    return ids, tokenizer.decode(ids)


@pytest.mark.parametrize(
    "change", [swap_two_tokens, drop_merges, add_a_space, lower_the_case, drop_the_decoder, add_a_first_token]
)
def test_another_tokenizer_fails(tmp_path, change):
    actual = edited_llama(tmp_path / "actual")
    edit_tokenizer(actual, change)
    assert round_trip(actual) != round_trip(TINY_LLAMA)
    assert failures(TINY_LLAMA, actual) == {"add_bos_token" if change is add_a_first_token else "tokenizer"}
    assert failures(TINY_LLAMA, actual, exclude="tokenizer") == set()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_no_usable_tokenizer_fails_unless_it_is_excluded(tmp_path, capsys, is_damaged):
    actual = edited_llama(tmp_path / "actual")
    (actual / "tokenizer.json").unlink()
    if is_damaged:
        (actual / "tokenizer.json").write_text("{}")
    gate = ["diff", str(TINY_LLAMA), str(actual), "--min-sqnr", "10"]
    assert run(gate) == 1 and "failed: tokenizer differs" in capsys.readouterr().err
    assert run([*gate, "--exclude", "tokenizer"]) == 0
    assert "Skipped on request: tokenizer." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "fields", "name"),
    [
        ("config.json", {"eos_token_id": 5}, "eos_token_id"),
        ("generation_config.json", {"eos_token_id": [0, 5]}, "eos_token_id"),
        ("tokenizer_config.json", {"eos_token": "a"}, "eos_token_id"),
        ("config.json", {"bos_token_id": 5}, "bos_token_id"),
    ],
)
def test_another_special_id_fails_wherever_it_is_stated(tmp_path, file, fields, name):
    actual = edited_llama(tmp_path / "actual")
    edit_json(actual / file, **fields)
    assert name in failures(TINY_LLAMA, actual)


def test_a_chat_template_counts_wherever_it_is_stored(tmp_path):
    reference, actual = (edited_llama(tmp_path / side) for side in "ab")
    edit_json(reference / "tokenizer_config.json", chat_template=TEMPLATE)
    assert failures(reference, actual) == failures(actual, reference) == {"chat_template"}
    (actual / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.role }}", "{{m.role}}") + "\n")
    assert failures(reference, actual) == set()
    (actual / "chat_template.jinja").write_text(TEMPLATE.replace(": ", ":"))
    assert failures(reference, actual, exclude="tokenizer") == {"chat_template"}
    assert failures(reference, actual, exclude="chat_template") == set()


def test_a_tokenizer_that_transformers_saved_again_passes(tmp_path):
    reference, actual = (edited_llama(tmp_path / side) for side in "ab")
    edit_json(reference / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", chat_template=TEMPLATE)

    def split_digits(described):
        steps = [{"type": "Digits", "individual_digits": True}, described["pre_tokenizer"]]
        described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}

    edit_tokenizer(reference, split_digits)
    tokenizer = transformers.AutoTokenizer.from_pretrained(reference)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(TEXT, truncation=True, padding="max_length", max_length=4)
    tokenizer.save_pretrained(actual)
    (actual / "generation_config.json").unlink()
    assert failures(reference, actual) == set()
    # transformers ignores this step, but the runtimes that read the file do not.
    edit_tokenizer(actual, lower_the_case)
    assert failures(reference, actual) == {"tokenizer"}


def test_differences_are_found_without_torch_and_transformers(tmp_path):
    actual = edited_llama(tmp_path / "actual", rope_parameters=None, rope_theta=1e4, rms_norm_eps=0.1)
    edit_tokenizer(actual, add_a_space)
    program = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import fewbits
print([entry["name"] for entry in fewbits.diff({str(TINY_LLAMA)!r}, {str(actual)!r}).differences])
"""
    assert output_of(program) == "['rms_norm_eps', 'tokenizer']"


def test_the_tokenizer_of_a_hub_model_is_fetched(hub, tmp_path):  # noqa: F811
    actual = edited_llama(tmp_path / "actual")
    edit_tokenizer(actual, add_a_space)
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}
    program = f"""
import sys
sys.modules["transformers"] = None
import fewbits
print([entry["status"] for entry in fewbits.diff("org/plain", {str(actual)!r}).differences])
"""
    with mock.patch.dict(REPOSITORIES, {"org/plain": {path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()}}):
        assert output_of(program, HF_HUB_OFFLINE=0, no_proxy="127.0.0.1", **settings) == "['differs']"

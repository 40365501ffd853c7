"""Text of every kind, against transformers' own tokenizer and chat templates."""

import json
import random
import sys
import tracemalloc
from pydoc_data.topics import topics
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from fewbits._llm.samples import samples_of
from fewbits._llm.text import HELD_BACK, read_text
from support import TINY_LLAMA

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}\n{% endfor %}"
)
WORDS = topics["specialnames"].split()
DOCUMENTS = [f"{n} é😀 " + " ".join(random.Random(n).choices(WORDS, k=5 + n % 7 * 40)) for n in range(200)]
CHATS = [[{"role": "user", "content": each[:40]}, {"role": "assistant", "content": each[40:]}] for each in DOCUMENTS]
CHATS[0][1]["tool_calls"] = [{"arguments": {"a": 1, "b": 2}, "name": "add"}]
PROSE = "\n".join(DOCUMENTS)


@pytest.fixture
def tokenizer():
    """It adds a BOS."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_LLAMA, chat_template=TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    return tokenizer


@pytest.fixture(params=["held", "sought"])
def any_size(request, monkeypatch):
    if request.param == "sought":
        monkeypatch.setattr("fewbits._llm.text_file.LARGEST_HELD", 100)


def sampled(path, tokenizer, samples=8, seq_len=64, **options):
    return samples_of(read_text(path, samples, seq_len), tokenizer, SimpleNamespace(vocab_size=512), **options)


def saved(path, content, **options):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path, row_group_size=30)
    else:
        lines = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        path.write_text(lines, **{"encoding": "utf-8"} | options)
    return path


def corpus(folder, kind, tokenizer):
    """A file, and its tokens according to transformers."""
    if kind == "plain.txt":
        return saved(folder / kind, PROSE), tokenizer(PROSE).input_ids
    if kind.startswith("chats"):
        ids = [token for chat in CHATS for token in tokenizer.apply_chat_template(chat, return_dict=False)]
        return saved(folder / kind, [{"messages": chat} for chat in CHATS]), ids
    documents = [PROSE] if kind.startswith("one") else DOCUMENTS
    ids = [token for each in documents for token in (*tokenizer(each).input_ids, tokenizer.eos_token_id)]
    return saved(folder / kind, [{"id": 1, "text": each} for each in (*documents[:1], None, *documents[1:])]), ids


def starts_in(ids, samples):
    whole = "".join(map(chr, ids))
    return [whole.index("".join(map(chr, sample))) for sample in samples.tolist()]


KINDS = ["plain.txt", "documents.ndjson", "documents.parquet", "chats.jsonl", "chats.parquet", "one.jsonl"]


@pytest.mark.parametrize("kind", KINDS)
def test_from_the_start_and_spread(tmp_path, tokenizer, any_size, kind):
    path, ids = corpus(tmp_path, kind, tokenizer)
    assert sampled(path, tokenizer, 100, spread=False).tokens.flatten().tolist() == ids[:6400]
    tokens, held_back, notes = sampled(path, tokenizer, spread=True)
    assert (len(tokens), len(held_back), notes) == (8, HELD_BACK, [])
    starts = sorted(starts_in(ids, tokens) + starts_in(ids, held_back))
    assert all(abs(start / len(ids) - n / 12) < 0.04 for n, start in enumerate(starts))


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_pieces_join_as_the_whole_text_would(tmp_path, tokenizer, kind):
    content = PROSE[:9000] + " " * 3001 + "1234567" * 500 + "=" * 2500 + "語😀" * 900 + "<|endoftext|>" * 200 + "end"
    if kind == "metaspace":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.train_from_iterator([content], tokenizers.trainers.BpeTrainer(vocab_size=400, max_token_length=16))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    ids = tokenizer(content).input_ids
    tokens = sampled(saved(tmp_path / "a.txt", content), tokenizer, 10**5, 2, spread=False).tokens
    assert tokens.flatten().tolist() == ids[: len(ids) // 2 * 2]


@pytest.mark.parametrize(("spare", "held"), [(-3, 0), (0, 0), (2, 2), (4, 4), (9, 4)])
def test_calibration_samples_come_first_in_a_tight_text(tmp_path, tokenizer, spare, held):
    ids = tokenizer(PROSE[:6000]).input_ids
    room = len(ids) // 64
    tokens, held_back, notes = sampled(saved(tmp_path / "a.txt", PROSE[:6000]), tokenizer, room - spare, spread=True)
    assert (len(tokens), len(held_back), bool(notes)) == (min(room, room - spare), held, spare < 0)
    starts = starts_in(ids, tokens) + starts_in(ids, held_back)
    assert len({start // 64 for start in starts}) == len(starts) and not any(start % 64 for start in starts)


def test_one_sample_can_be_enough(tmp_path, tokenizer):
    path = saved(tmp_path / "a.txt", PROSE[:170])
    assert len(sampled(path, tokenizer, spread=False, fewest=1).tokens) == 1
    with pytest.raises(ValueError, match="two samples need 128"):
        sampled(path, tokenizer, spread=True)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-16-be", "\r\n"), ("utf-32-le", "\r")])
def test_other_encodings(tmp_path, tokenizer, monkeypatch, encoding, newline):
    clean = saved(tmp_path / "a.txt", PROSE)
    other = saved(tmp_path / "b.txt", "\ufeff" + PROSE, encoding=encoding, newline=newline)
    assert sampled(other, tokenizer, spread=True).tokens.equal(sampled(clean, tokenizer, spread=True).tokens)
    monkeypatch.setattr("fewbits._llm.text_file.LARGEST_HELD", 100)
    monkeypatch.setattr("fewbits._llm.corpus.PIECE", 7)
    rows = read_text(other, 2, 2).corpus
    assert PROSE.startswith("".join(rows.row_at(position).content for position in range(0, 20_000, 7)))


def test_spacing_and_key_order_change_nothing(tmp_path, tokenizer):
    def reversed_keys(pairs):
        return dict(pairs[::-1])

    rows = [{"messages": chat} for chat in CHATS]
    others = json.loads(json.dumps(rows), object_pairs_hook=reversed_keys)
    lines = "\n\n".join(" " * n + json.dumps(row, ensure_ascii=False) for n, row in enumerate(others))
    paths = saved(tmp_path / "a.jsonl", rows), saved(tmp_path / "b.jsonl", lines, encoding="utf-16")
    first, second = (sampled(path, tokenizer, 8, 200, spread=True).tokens for path in paths)
    assert first.equal(second)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_large_file_costs_little(tmp_path, tokenizer, monkeypatch, name):
    monkeypatch.setattr("fewbits._llm.text_file.LARGEST_HELD", 10**6)
    path = saved(
        tmp_path / name, (json.dumps({"text": PROSE[:5000]}) + "\n" if "json" in name else "word " * 999) * 8000
    )
    tracemalloc.start()
    try:
        assert len(sampled(path, tokenizer, spread=True).tokens) == 8
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n\n' * 500 + '{"text": "b\n', "line 1001 of .* not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "id": 1}', "line 1 of .* fields are: prompt, id"),
        ("a.jsonl", '["a"]', "not an object"),
        ("a.jsonl", '{"text": 3}', "must be a string"),
        ("a.jsonl", '{"messages": [{"from": "human", "value": "a"}]}', "`role`"),
        ("a.parquet", [{"prompt": "a", "id": 1}], "columns are: prompt, id"),
        ("a.PARQUET", "words", "cannot be read as Parquet"),
        ("a.json", "[]", "JSON Lines"),
        ("a.txt", '{"text": "a"}', "JSON Lines"),
        ("a.jsonl.gz", "", "Unpack"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_early(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_text(saved(tmp_path / name, content), 2, 2)


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('No users') }}", "line 1 of .*: No users")]
)
def test_chats_need_a_template_that_takes_them(tmp_path, tokenizer, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        sampled(saved(tmp_path / "a.jsonl", [{"messages": CHATS[1]}]), tokenizer, spread=True)


def test_missing_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"\[torch\]"):
        read_text(tmp_path / "a.parquet", 2, 2)

"""Text of every kind, against transformers' own tokenizer and chat templates."""

import csv
import gzip
import itertools
import json
import os
import random
import socket
import sys
import threading
import tracemalloc
from pydoc_data.topics import topics

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import transformers

from fewbits._engines.run_options import text_named
from fewbits._engines.samples import TokenLimits, samples_of
from fewbits._engines.transformers.samples import as_tensors
from fewbits._engines.transformers.tokenizer import FolderTokenizer
from fewbits._text.names import TypedName, public_names
from fewbits._text.sources import HELD_BACK, read_text
from fewbits._text.tokenizing import Packer
from tests.support import TINY_LLAMA

BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}\n{% endfor %}"
)
#: As SmolVLM's, which writes nothing for a string.
PARTS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% for part in m.content %}{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}\n{% endfor %}"
)
WORDS = topics["specialnames"].split()
DOCUMENTS = [f"{n} é😀 " + " ".join(random.Random(n).choices(WORDS, k=15 + n % 7 * 40)) for n in range(200)]
CHATS = [[{"role": "user", "content": each[:40]}, {"role": "assistant", "content": each[40:]}] for each in DOCUMENTS]
TOOL_CALL = {"role": "assistant", "content": "", "tool_calls": [{"arguments": {"a": 1, "b": 2}, "name": "add"}]}
PROSE = "\n".join(DOCUMENTS)
OTHER_PROSE = topics["types"]


@pytest.fixture
def tokenizer():
    """It adds a BOS, which is not its EOS."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_LLAMA, chat_template=TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", BOS)]
    )
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(EOS)
    return tokenizer


def sampled(text, tokenizer, samples=8, seq_len=64, evaluation=None, **options):
    evaluation = evaluation and read_text(evaluation, HELD_BACK, seq_len)
    packer = Packer(FolderTokenizer(tokenizer))
    found = samples_of(read_text(text, samples, seq_len), packer, TokenLimits(512), evaluation=evaluation, **options)
    return as_tensors(found)


def saved(path, content, **options):
    if isinstance(content, str):
        path.write_text(content, **{"encoding": "utf-8"} | options)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path, row_group_size=30)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(content)
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
            writer = csv.DictWriter(file, content[0], **{"delimiter": "," if path.suffix == ".csv" else "\t"} | options)
            writer.writeheader()
            writer.writerows(content)
    elif path.suffix == ".json":
        saved(path, json.dumps(content, indent=1), **options)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(saved(path.with_suffix(""), content, **options).read_bytes()))
    elif path.suffix:
        saved(path, "".join(json.dumps(row) + "\n" for row in content), **options)
    else:
        (path / "data").mkdir(parents=True)
        saved(path / "README.md", "A card.")
        saved(path / "data/test-0.parquet", content[-9:])
        saved(path / "data/train-0.parquet", content[:3])
        saved(path / "data/train-1.parquet", content[3:])
    return path


def document_ids(tokenizer, documents):
    return [token for each in documents for token in (*tokenizer(each).input_ids, EOS)]


def chat_ids(tokenizer, chats):
    return [token for chat in chats for token in tokenizer.apply_chat_template(chat, return_dict=False)]


def corpus(folder, kind, tokenizer):
    """A file, and its tokens according to transformers."""
    if kind.startswith("plain"):
        return saved(folder / kind, PROSE), tokenizer(PROSE).input_ids
    if "chat" in kind:
        chats = [[*CHATS[0], TOOL_CALL], *CHATS[1:]]
        chats = [[*itertools.chain(*chats)]] if kind.startswith("one") else chats
        return saved(folder / kind, [{"messages": chat} for chat in chats]), chat_ids(tokenizer, chats)
    documents = [PROSE] if kind.startswith("one") else DOCUMENTS
    rows = [{"id": 1, "text": each} for each in (*documents[:1], None, *documents[1:])]
    return saved(folder / kind, rows), document_ids(tokenizer, documents)


def starts_in(ids, samples):
    """Where each sample lies among these tokens, apart from the BOS that it must start with."""
    assert samples[:, 0].eq(BOS).all() and samples[:, 1].ne(BOS).all()
    whole = "".join(map(chr, ids))
    return [whole.index("".join(map(chr, sample[1:]))) for sample in samples.tolist()]


def assert_starts_as(ids, text, tokenizer, samples=100):
    """The samples are these tokens in order, with none lost. A BOS is added to each that lacks one."""
    tokens = sampled(text, tokenizer, samples, spread=False).tokens
    assert len(tokens) == samples and tokens[:, 0].eq(BOS).all()
    position = 0
    for sample in tokens.tolist():
        own = sample if ids[position] == BOS else sample[1:]
        assert ids[position : position + len(own)] == own
        position += len(own)


DOCUMENT_KINDS = ["ndjson", "json", "jsonl.gz", "parquet", "arrow", "csv", "tsv"]
KINDS = ["plain.txt", "a.csv.gz", "folder", "one.jsonl", "chats.jsonl", "chats.parquet", "one_chat.jsonl"]


@pytest.mark.parametrize("kind", [*KINDS, *(f"documents [1].{suffix}" for suffix in DOCUMENT_KINDS)])
def test_from_the_start_and_spread(tmp_path, tokenizer, kind):
    path, ids = corpus(tmp_path, kind, tokenizer)
    assert_starts_as(ids, path, tokenizer)
    tokens, held_back, notes, *_ = sampled(path, tokenizer, spread=True)
    assert (len(tokens), len(held_back), notes) == (8, HELD_BACK, [])
    starts = sorted(starts_in(ids, tokens) + starts_in(ids, held_back))
    assert all(abs(start / len(ids) - n / 12) < 0.02 for n, start in enumerate(starts))


def in_parts(chat):
    def parts(text):
        return [{"type": "text", "text": text[:9]}, {"type": "image"}, {"type": "text", "text": text[9:]}]

    return [each | {"content": parts(each["content"])} for each in chat]


LAYOUTS = {
    "parts": lambda question, answer: {"messages": in_parts([question, answer])},
    "as a string": lambda question, answer: {"messages": json.dumps([question, answer])},
    "sharegpt": lambda question, answer: {
        "conversations": [{"from": "human", "value": question["content"]}, {"from": "gpt", "value": answer["content"]}]
    },
    "alpaca": lambda question, answer: {"instruction": question["content"], "input": "", "output": answer["content"]},
    "completion": lambda question, answer: {"prompt": [question], "completion": [answer]},
}


@pytest.mark.parametrize("template", [TEMPLATE, PARTS_TEMPLATE], ids=["strings", "parts"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_a_chat(tmp_path, tokenizer, layout, template):
    ids = chat_ids(tokenizer, CHATS[:20])
    tokenizer.chat_template = template
    assert_starts_as(ids, saved(tmp_path / "a.parquet", [LAYOUTS[layout](*chat) for chat in CHATS[:20]]), tokenizer, 20)


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"prompt": text[:30], "completion": text[30:]},
        lambda text: {"id": 7, "sentence": text},
        lambda text: {"Title": "a", " Text": text},
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_layouts_of_a_document(tmp_path, tokenizer, name, row):
    path = saved(tmp_path / name, [row(each) for each in DOCUMENTS[:20]])
    assert_starts_as(document_ids(tokenizer, DOCUMENTS[:20]), path, tokenizer, 20)


def test_instructions_are_documents_for_a_model_without_a_template(tokenizer):
    tokenizer.chat_template = None
    rows = [{"instruction": "Go on.", "input": each[:40], "output": each[40:]} for each in DOCUMENTS[:20]]
    assert_starts_as(document_ids(tokenizer, ["\n\n".join(row.values()) for row in rows]), rows, tokenizer, 20)


def test_cells_that_look_like_numbers_are_text(tmp_path, tokenizer):
    cells = ["007", "1.50"] * 300 + ["null", "NA"] * 300
    path = saved(tmp_path / "a.csv", [{"text": cell} for cell in cells])
    assert_starts_as(document_ids(tokenizer, cells), path, tokenizer, 70)


def test_strings_and_rows_from_python(tokenizer):
    ids = document_ids(tokenizer, DOCUMENTS[:20])
    endless = ({"text": each} for each in itertools.cycle(DOCUMENTS))
    for text in (DOCUMENTS, iter(DOCUMENTS), datasets.Dataset.from_dict({"text": DOCUMENTS}), endless):
        assert_starts_as(ids, text, tokenizer, 20)
    assert_starts_as(chat_ids(tokenizer, CHATS[:20]), CHATS, tokenizer, 20)
    assert sampled(endless, tokenizer, spread=True).notes == ["Only the first 10,000 rows of the given text were read."]
    for wrong in (7, b"text", {"text": "a"}):
        with pytest.raises(TypeError, match="strings or rows"):
            read_text(wrong, 2, 2)


def test_a_pipe(tokenizer):
    read_end, write_end = os.pipe()

    def write():
        with open(write_end, "w", encoding="utf-8") as pipe:
            pipe.write(PROSE)

    threading.Thread(target=write).start()
    assert_starts_as(tokenizer(PROSE).input_ids, f"/dev/fd/{read_end}", tokenizer)
    os.close(read_end)


@pytest.mark.parametrize("spread", [True, False])
def test_several_texts_share_the_samples_whatever_their_lengths(tmp_path, tokenizer, spread):
    long, short = saved(tmp_path / "a.txt", PROSE), saved(tmp_path / "b.txt", OTHER_PROSE[:9000])
    tokens = sampled([str(long), str(short)], tokenizer, spread=spread).tokens
    assert len(set(starts_in(tokenizer(PROSE).input_ids, tokens[::2]))) == 4
    assert len(set(starts_in(tokenizer(OTHER_PROSE[:9000]).input_ids, tokens[1::2]))) == 4
    assert len(sampled([long, saved(short, OTHER_PROSE[:200])], tokenizer, spread=spread).tokens) == 8
    twice, once = (sampled(text, tokenizer, spread=spread) for text in ([long, saved(short, PROSE)], long))
    assert twice.tokens.equal(once.tokens) and twice.held_back.equal(once.held_back)
    with pytest.raises(ValueError, match="auto cannot be given with another"):
        text_named([TypedName("auto"), long], 8, 64)


def shared_runs(first, second):
    def runs(samples):
        return {tuple(run) for run in samples.unfold(1, 24, 1).flatten(0, 1).tolist()}

    return runs(first) & runs(second)


@pytest.mark.parametrize("case", ["same", "copy", "a part", "chats"])
def test_scored_text_is_never_calibrated_on(tmp_path, tokenizer, case):
    content = [{"messages": chat} for chat in CHATS[:25]] if case == "chats" else PROSE[:20_000]
    text = evaluation = saved(tmp_path / ("a.jsonl" if case == "chats" else "a.txt"), content)
    if case == "chats":
        evaluation = saved(tmp_path / "b.parquet", content[::-1])
    elif case != "same":
        evaluation = saved(tmp_path / "b.txt", content[7777:] if case == "a part" else content, encoding="utf-16")
    alone = sampled(evaluation, tokenizer, HELD_BACK, 256, spread=False).tokens
    assert shared_runs(sampled(text, tokenizer, 24, 256, spread=True).tokens, alone)
    found = sampled(text, tokenizer, 24, 256, evaluation, spread=True)
    assert found.held_back.equal(alone) and len(found.tokens) == 24
    assert not shared_runs(found.tokens, alone)
    assert found.shares_evaluation and "flatters" in found.notes[-1]


def test_a_shared_system_prompt_is_not_taken_for_scored_text(tokenizer):
    chats = [[{"role": "system", "content": OTHER_PROSE[:3000]}, *chat] for chat in CHATS]
    found = sampled(chats[:100], tokenizer, evaluation=chats[100:], spread=True)
    assert not found.notes and found.tokens.equal(sampled(chats[:100], tokenizer, spread=True).tokens)


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_samples_from_the_start_are_the_whole_texts_tokens(tmp_path, kind):
    content = PROSE[:9000] + " " * 3001 + "1234567" * 500 + "=" * 2500 + "語😀" * 900 + "<|endoftext|>" * 200 + "end"
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY_LLAMA)
    if kind == "metaspace":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.train_from_iterator([content], tokenizers.trainers.BpeTrainer(vocab_size=400, max_token_length=16))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    ids = tokenizer(content).input_ids
    for count in (100, 2000, 10**5):
        tokens = sampled(saved(tmp_path / "a.txt", content), tokenizer, count, 2, spread=False).tokens
        assert tokens.flatten().tolist() == ids[: min(len(ids) // 2, count) * 2]


@pytest.mark.parametrize(("spare", "held"), [(-3, 0), (0, 0), (2, 2), (4, 4), (9, 4)])
def test_calibration_samples_come_first_in_a_tight_text(tmp_path, tokenizer, spare, held):
    ids = tokenizer(PROSE[:6000]).input_ids[1:]
    room = len(ids) // 63
    tokens, held_back, notes, *_ = sampled(
        saved(tmp_path / "a.txt", PROSE[:6000]), tokenizer, room - spare, spread=True
    )
    assert (len(tokens), len(held_back), bool(notes)) == (min(room, room - spare), held, spare < 0)
    starts = starts_in(ids, tokens) + starts_in(ids, held_back)
    assert len({start // 63 for start in starts}) == len(starts) and not any(start % 63 for start in starts)


def test_one_sample_can_be_enough(tmp_path, tokenizer):
    path = saved(tmp_path / "a.txt", PROSE[:170])
    assert len(sampled(path, tokenizer, spread=False, fewest=1).tokens) == 1
    with pytest.raises(ValueError, match="two samples need 128"):
        sampled(path, tokenizer, spread=True)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-16-be", "\r\n"), ("utf-32-le", "\r")])
def test_other_encodings(tmp_path, tokenizer, encoding, newline):
    clean = saved(tmp_path / "a.txt", PROSE)
    other = saved(tmp_path / "b.txt", "\ufeff" + PROSE, encoding=encoding, newline=newline)
    assert sampled(other, tokenizer, spread=True).tokens.equal(sampled(clean, tokenizer, spread=True).tokens)


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ";"), ("utf-16", "\t")])
def test_tables_as_spreadsheets_save_them(tmp_path, tokenizer, encoding, delimiter):
    rows = [{"text": each, "source": "web"} for each in DOCUMENTS[:20]]
    path = saved(tmp_path / "a.csv", rows, encoding=encoding, delimiter=delimiter)
    assert_starts_as(document_ids(tokenizer, DOCUMENTS[:20]), path, tokenizer, 20)


def test_spacing_and_key_order_change_nothing(tmp_path, tokenizer):
    def reversed_keys(pairs):
        return dict(pairs[::-1])

    rows = [{"messages": [TOOL_CALL, *chat]} for chat in CHATS]
    others = json.loads(json.dumps(rows), object_pairs_hook=reversed_keys)
    lines = "\n\n".join(" " * n + json.dumps(row, ensure_ascii=False) for n, row in enumerate(others))
    paths = saved(tmp_path / "a.jsonl", rows), saved(tmp_path / "without a suffix", lines, encoding="utf-16")
    first, second = (sampled(path, tokenizer, 8, 200, spread=True).tokens for path in paths)
    assert first.equal(second)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_a_large_file_is_neither_held_nor_tokenized(tmp_path, tokenizer, monkeypatch, name):
    path = saved(tmp_path / name, [{"text": PROSE[:5000]}] * 2000 if "json" in name else PROSE[:5000] * 2000)
    lengths, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *a, **k: lengths.append(len(a[1])) or call(*a, **k))
    tracemalloc.start()
    try:
        assert len(sampled(path, tokenizer, spread=True).tokens) == 8
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()
    assert sum(lengths) < 30_000


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.arrow", "folder"])
def test_a_local_table_reaches_no_network_and_no_cache(tmp_path, tokenizer, monkeypatch, name):
    (cache := tmp_path / "cache").mkdir()
    for setting in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, setting, cache)
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    assert len(sampled(corpus(tmp_path, name, tokenizer)[0], tokenizer, spread=True).tokens) == 8
    assert not attempts and not list(cache.iterdir())


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_columns_that_datasets_stores_as_json(tmp_path, tokenizer, name):
    """It does so where some contents are strings and others are lists of parts."""
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    chats = [[question, *in_parts([answer])] for question, answer in CHATS[:20]]
    table = datasets.Dataset.from_dict({"messages": chats}, features)
    (table.save_to_disk if name == "saved" else table.to_parquet)(tmp_path / name)
    assert_starts_as(chat_ids(tokenizer, CHATS[:20]), tmp_path / name, tokenizer, 20)


def test_a_saved_data_set(tmp_path, tokenizer):
    datasets.Dataset.from_dict({"text": DOCUMENTS[:20]}).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    assert_starts_as(document_ids(tokenizer, DOCUMENTS[:20]), tmp_path / "saved", tokenizer, 20)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n\n' * 500 + '{"text": "b\n', "line 1001 of .* not valid JSON"),
        ("a.jsonl", '{"title": "a", "body": "b", "id": 1}', "line 1 of .* fields are: title, body, id"),
        ("a.jsonl", '{"text": "a"}\n{"id": "b"}', "line 2 of .* fields are: id"),
        ("a.jsonl", '{"id": "a", "input_ids": [1]}', "fields are: id, input_ids"),
        ("a.jsonl", "3", "not an object"),
        ("a.jsonl", '{"text": 3}', "must be a string"),
        ("a.jsonl", '{"messages": [{"speaker": "human", "value": "a"}]}', "`role`"),
        ("a.json", '[{"text": "a"}, {"text": b}, {}]', r"row 2 of .* not valid JSON \(Expecting value at character 10"),
        ("a.json", '[{"text": "a"}', "row 2 of .* closing bracket"),
        ("a.json", '[{"text": "a"}] [', "goes on after"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", [{"title": "a", "body": "b"}], "row 1 of .* fields are: title, body"),
        ("a.PARQUET", "words", "cannot be read as Parquet"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "Expected 2 fields in line 3"),
        ("a.csv", "id,text\n1,a, b\n2,c\n", "first row has more fields"),
        ("a.jsonl.gz", "words", "cannot be read: Not a gzipped file"),
        ("a.tar.gz", [], "Unpack"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_early_in_one_line(tmp_path, caplog, monkeypatch, name, content, cause):
    monkeypatch.setattr(datasets.logging.get_logger(), "propagate", True)
    with pytest.raises(ValueError, match=cause):
        read_text(saved(tmp_path / name, content), 2, 2)
    assert not caplog.records


@pytest.mark.parametrize("name", ["missing", "missing.parquet", "data/missing.txt", "here/missing"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(datasets, "load_dataset")
    (tmp_path / "here").mkdir()
    with pytest.raises(FileNotFoundError):
        read_text([TypedName(name)], 2, 2)
    with pytest.raises(FileNotFoundError, match="missing"):
        read_text([__file__, "missing.txt"], 2, 2)


def test_a_folder_of_notes(tmp_path, tokenizer):
    for name, document in zip(["a.md", "b/train times.txt", "c.txt"], DOCUMENTS[4:], strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        saved(tmp_path / name, document)
    ids = document_ids(tokenizer, DOCUMENTS[4:7])
    assert_starts_as(ids, tmp_path, tokenizer, len(ids) // 64)


def test_public_names_hold_no_folder_and_no_text(tmp_path):
    names = [tmp_path / "a.txt", "org/name:en", "auto", "./auto"]
    assert public_names(names) == ["a.txt", "org/name:en", "auto", "./auto"]
    assert public_names(DOCUMENTS) == public_names(iter(DOCUMENTS)) == ["TEXT"]


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('No users') }}", "line 1 of .*: No users")]
)
def test_chats_need_a_template_that_takes_them(tmp_path, tokenizer, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        sampled(saved(tmp_path / "a.jsonl", [{"messages": CHATS[1]}]), tokenizer, spread=True)


def test_missing_datasets_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ImportError, match=r"\[torch\]"):
        read_text(saved(tmp_path / "a.csv", "text"), 2, 2)


def contents_of(text):
    """A document's text, or a chat's roles and contents."""
    return [
        [(each["role"], each["content"]) for each in piece.messages] if hasattr(piece, "messages") else piece.text
        for piece in read_text(text, 2, 2).sources[0].read()
        if piece.size
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [("index.csv", [{"file": "one.txt", "words": 9}]), ("meta.json", '{"name": "my corpus"}'), ("a.jsonl", '"index"')],
)
def test_a_folders_text_is_not_its_index(tmp_path, name, content):
    saved(tmp_path / name, content)
    prose = saved(tmp_path / "one.txt", PROSE[:900])
    assert contents_of(tmp_path) == [PROSE[:900]]
    saved(prose, "A few words.")
    with pytest.raises(ValueError, match=f"two kinds(?=.*one.txt)(?=.*{name})"):
        contents_of(tmp_path)


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["dev-guide.txt", "test-driving.txt", "train_notes.txt"], []),
        (["blood-test.txt", "license-plates.txt", "train.txt"], ["README.md", "LICENSE.txt", "test.txt", "dev/a.txt"]),
        (["night-train.txt", "test.txt"], ["readme.txt"]),
        (["wiki.train.txt"], ["wiki.valid.txt", "test-00000.txt"]),
        (["train_sft-00000-of-00001.txt"], ["test_sft-00000-of-00001.txt"]),
    ],
)
def test_only_splits_and_cards_are_left_out_of_a_folder(tmp_path, read, left_out):
    for name in read + left_out:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        saved(tmp_path / name, name)
    assert contents_of(tmp_path) == read


PAIR = [("user", "Q"), ("assistant", "A")]
MESSAGES = [{"role": role, "content": content} for role, content in PAIR]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Q", "answer": "A"}, PAIR),
        ({"instruction": "", "input": "Q", "output": "A"}, PAIR),
        ({"question": "Q", "completion": "A"}, PAIR),
        ({"instruction": "Q", "response": "A", "category": "open_qa", "prompt": "### Task: Q"}, PAIR),
        ({"instruction": "Do", "prompt": "Q", "output": "A"}, [("user", "Do\n\nQ"), PAIR[1]]),
        ({"system": "S", "messages": MESSAGES}, [("system", "S"), *PAIR]),
        ({"system": "S", "prompt": "Q", "completion": "A"}, [("system", "S"), *PAIR]),
        ({"system": "S", "prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, [("system", "S"), *PAIR]),
        ({"messages": [{"role": role, "content": [{"type": "text", "content": text}]} for role, text in PAIR]}, PAIR),
    ],
)
def test_a_row_is_read_whole(tmp_path, name, row, expected):
    assert contents_of(saved(tmp_path / name, [row])) == [expected]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"instruction": "Q", "solution": "A"}, "instruction, solution"),
        ({"instruction": "Q", "answers": ["A"]}, "instruction, answers"),
        ({"problem": "Q", "completion": "A"}, "problem, completion"),
        ({"instruction": "Sum up.", "article": PROSE[:300], "output": "A"}, "instruction, article, output"),
        ({"messages": [{"role": "user", "content": [{"body": "Q", "type": "text"}]}]}, "body, type"),
    ],
)
def test_a_row_that_would_lose_its_text_is_refused(tmp_path, name, row, fields):
    with pytest.raises(ValueError, match=f"1 of .* fields are: {fields}$"):
        contents_of(saved(tmp_path / name, [row]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("step", [1, -1])
def test_the_only_text_field_does_not_depend_on_the_order(tmp_path, name, step):
    rows = [{"question": "What is 2+2?", "answer": "4"}, {"question": "Why?", "answer": "It just is."}]
    with pytest.raises(ValueError, match="fields are: question, answer"):
        contents_of(saved(tmp_path / name, rows[::step]))
    rows = [{"line": None, "label": 1}, {"line": "a", "label": None}, {"line": "b", "label": 0}]
    assert contents_of(saved(tmp_path / name, rows[::step])) == ["a", "b"][::step]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Hello, he said', "Nothing.", '"Bye, she said'],
        ['"Hello, he said', "Nothing.", 'and left."'],
        ['"Hello," he said', "Nothing."],
        ["Nothing.", '"Hello'],
    ],
)
def test_quotes_in_a_tsv_may_be_text(tmp_path, cells):
    lines = [f"{number}\t{cell}\n" for number, cell in enumerate(cells)]
    assert contents_of(saved(tmp_path / "a.tsv", "id\ttext\n" + "".join(lines))) == cells


@pytest.mark.parametrize("others", [{}, {"id": 1}])
def test_quotes_in_a_tsv_may_enclose_cells(tmp_path, others):
    cells = ['"Hello," he said', "two\nlines"]
    assert contents_of(saved(tmp_path / "a.tsv", [others | {"text": cell} for cell in cells])) == cells


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_quote_that_is_left_open_is_refused_by_its_line(tmp_path, name, separator):
    content = 'id,text\n1,"two\nlines"\n2,"Hello\n3,"Bye\n'.replace(",", separator)
    with pytest.raises(ValueError, match=r"line 4 of .* starts with a quote"):
        contents_of(saved(tmp_path / name, content))


@pytest.mark.parametrize("kind", ["plain", "rows", "chats"])
def test_scored_text_is_found_between_the_samples(tmp_path, tokenizer, kind):
    if kind == "plain":
        text = saved(tmp_path / "a.txt", PROSE)
        part = saved(tmp_path / "b.txt", PROSE[9_100:18_100])
    else:
        text = DOCUMENTS if kind == "rows" else CHATS
        part = text[20:10:-1]
    found = sampled(text, tokenizer, 2, evaluation=part, spread=True)
    assert found.tokens.equal(sampled(text, tokenizer, 2, spread=True).tokens)
    assert found.shares_evaluation and "flatters" in found.notes[-1]


def test_a_shared_heading_is_not_taken_for_scored_text(tokenizer):
    heading = OTHER_PROSE[:130]
    documents = [heading + each for each in DOCUMENTS]
    assert not sampled(documents[:100], tokenizer, 2, 512, documents[100:], spread=True).shares_evaluation

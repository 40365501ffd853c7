"""Several texts, text from Python and from the hub, through whole commands."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tokenizers
import torch

import fewbits
from fewbits._checkpoints import open_source
from fewbits._cli import run
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.transformers.opening import open_folder_on_text
from tests.support import run_python
from tests.support.language_models import divergence, original, random_model, tokens_of

FEW = ["--samples", "4", "--seq-len", "32"]
COMMIT = "c0ffee00" * 5


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model whose tokenizer adds the BOS 0, and another with other weights."""
    folder = tmp_path_factory.mktemp("models")
    first, second = random_model(folder / "first"), random_model(folder / "second", initializer_range=0.12)
    tokenizer = tokenizers.Tokenizer.from_file(str(first / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    for each in (first, second):
        tokenizer.save(str(each / "tokenizer.json"))
    return first, second


def test_diff_scores_both_texts_with_a_bos_in_every_sample(tmp_path, models, text, other_text):
    texts = ["--text", str(text), "--text", str(other_text)]
    assert run(["diff", *map(str, models), *texts, *FEW, "-o", str(tmp_path / "report.json")]) == 0
    words = torch.cat([tokens_of(models[0], each, 0, 1, 63)[0, 1:].view(2, 31) for each in (text, other_text)])
    expected = divergence(*map(original, models), torch.nn.functional.pad(words, (1, 0)))
    assert fewbits.Report.load(tmp_path / "report.json").kl == pytest.approx(expected, rel=1e-3)


def test_every_sample_of_the_models_own_text_starts_with_bos(models):
    samples = open_folder_on_text(open_source(models[0]), OwnText(3, 130), RunOptions(lambda done, total: None)).samples
    assert samples.tokens[:, 0].tolist() == [0, 0, 0]


def test_a_card_names_texts_without_their_folders(tmp_path, models, text, other_text, capsys):
    copy = shutil.copy(text, tmp_path / "copy.txt")
    texts = ["--text", str(text), "--text", str(other_text), "--eval-text", str(copy)]
    assert (
        run(["quantize", str(models[0]), "-f", "int4", "--effort", "fast", *texts, *FEW, "-o", f"{tmp_path}/out"]) == 0
    )
    card = (tmp_path / "out/README.md").read_text()
    assert "--text reference.txt --text other.txt --eval-text copy.txt" in card and str(text.parent) not in card
    assert "flatters" in capsys.readouterr().out and "flatters" in card


def test_strings_from_python_reach_no_file(tmp_path, models, text):
    documents = (f"Confidential: {each}" for each in text.read_text().split("\n\n"))
    written = fewbits.export(models[0], "int4", tmp_path / "out", text=documents, effort="fast", samples=4, seq_len=32)
    assert written.kl > 0 and "--text TEXT" in (written.path / "README.md").read_text()
    assert not any(b"Confidential" in file.read_bytes() for file in written.path.iterdir())


FILES = {
    f"{config}/{split}.jsonl": "".join(f'{{"text": "{config} {split} {n}"}}\n' for n in range(count)).encode()
    for config, split, count in (("en", "test", 3), ("en", "train", 10_500), ("de", "test", 3))
}
CONFIGS = [
    {
        "config_name": "en",
        "default": True,
        "data_files": [{"split": s, "path": f"en/{s}.jsonl"} for s in ("test", "train")],
    },
    {"config_name": "de", "data_files": [{"split": "test", "path": "de/test.jsonl"}]},
]
FILES["README.md"] = f"---\nconfigs: {json.dumps(CONFIGS)}\n---\n".encode()


class DataSetHub(BaseHTTPRequestHandler):
    """It has the one data set org/rows."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    do_POST = do_GET

    def do_HEAD(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = self.answer(self.path.partition("?")[0].replace("%2F", "/")) if "org/rows" in self.path else None
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "org/rows" in self.path else "RepoNotFound")
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def answer(self, path):
        name = "/".join(path.split("/")[7 if path.startswith("/api") else 6 :])
        if "/resolve/" in path:
            return FILES.get(name)
        if "/tree/" not in path and "/paths-info/" not in path:
            return json.dumps({"id": "org/rows", "sha": COMMIT}).encode()
        entries = [{"type": "file", "path": each, "size": len(FILES[each]), "oid": "0"} for each in FILES]
        entries += [{"type": "directory", "path": each, "oid": "0"} for each in ("en", "de")]
        return json.dumps([each for each in entries if each["path"].rpartition("/")[0] == name]).encode()

    def log_message(self, *_):
        pass


READING = """
import datasets
from fewbits._text.sources import read_text
datasets.config.USE_PARQUET_EXPORT = False  # It would ask another host.
for name in ("org/rows", "org/rows:de", "org/rows::test", "org/rows::dev", "org/other"):
    try:
        [source] = read_text(name, 2, 2).sources
        print([*source.read()][-1].text, *source.notes, sep="; ")
    except ValueError as error:
        print(error)
"""


def test_a_data_set_on_the_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), DataSetHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}
        settings |= {"HF_HUB_CACHE": tmp_path, "HF_UPDATE_DOWNLOAD_COUNTS": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
        try:
            done = run_python("-c", READING, cwd=tmp_path, no_proxy="127.0.0.1", USE_TORCH=0, **settings)
        finally:
            server.shutdown()
    assert done.stderr == ""
    *found, no_split, no_data_set = done.stdout.splitlines()
    assert found == ["en train 9999; Only the first 10,000 rows of org/rows were read.", "de test 2", "en test 2"]
    assert no_split.endswith("its splits are test, train")
    assert "is not a file or folder here" in no_data_set and "doesn't exist on the Hub" in no_data_set

"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import ModelCard
from safetensors.numpy import save

from tests.support import LLAMA_CPP, TINY_LLAMA, gaussian, run_python
from tests.support.converted_families import folder_of
from tests.support.model_folders import NOT_SIDE_FILES, SIDE_FILES, files_in

COMMIT = "c0ffee00" * 5
WEIGHTS = {name: save({name: gaussian(2, 32)}) for name in ("first", "second")}
#: One float32 tensor, "w", of 1 x 32 zeros.
GGUF = struct.pack("<4sIQQQ1sIQQIQ", b"GGUF", 3, 1, 0, 1, b"w", 2, 32, 1, 0, 0).ljust(96 + 128, b"\0")
BERT = {"model_type": "bert", "architectures": ["BertModel"]}
REPOSITORIES = {
    "org/sharded": {
        "model.safetensors.index.json": json.dumps({"weight_map": {n: f"{n}.safetensors" for n in WEIGHTS}}).encode(),
        **{f"{name}.safetensors": content for name, content in WEIGHTS.items()},
        "config.json": b"{}",
        "consolidated.safetensors": b"not wanted",
        "pytorch_model.bin": b"not wanted",
    },
    "org/tiny": {path.name: path.read_bytes() for path in TINY_LLAMA.iterdir()} | SIDE_FILES | NOT_SIDE_FILES,
    "org/adapter": {"adapter_config.json": b"{}", "adapter_model.safetensors": b"not wanted"},
    "org/bert": {"config.json": json.dumps(BERT).encode(), "model.safetensors": b"not wanted"},
    "org/empty": {"README.md": b""},
    "org/gguf": {"model.gguf": b"not wanted"},
    "org/several": {"a.gguf": b"not wanted", "q4/b.gguf": GGUF, "c.gguf": b"not wanted"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files, revision = REPOSITORIES.get("/".join(parts[:2])), parts[3] if len(parts) > 3 else "main"
        fault = (
            "RepoNotFound"
            if files is None
            else None
            if revision in ("main", "v1", self.server.commit)
            else "RevisionNotFound"
        )
        status, step = 404 if fault else 200, "listing" if self.path.startswith("/api") else self.command
        if parts[2:3] == ["tree"]:
            step = "tree"
        self.server.requests.append(step)
        if planned := self.server.faults.get(step):
            status, fault = planned.pop()
        if status != 200:
            body = b"{}"
        elif step == "listing":
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            body = json.dumps({"id": "id", "sha": self.server.commit, "siblings": siblings}).encode()
        elif step == "tree":
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(entries).encode()
        else:
            body = files[unquote("/".join(parts[4:]))]
            self.server.fetched.add(unquote("/".join(parts[4:])))
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": self.server.commit,
        }
        for name, value in (headers | ({"X-Error-Code": fault} if fault else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.requests, server.commit = set(), [], COMMIT
        #: For "listing", "tree", "HEAD" and "GET": the status and error code of each of the next answers.
        server.faults = {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def python(*arguments):
            endpoint = f"http://127.0.0.1:{server.server_port}"
            settings = {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 0}
            return run_python(*arguments, cwd=tmp_path, no_proxy="127.0.0.1", HF_HUB_DISABLE_TELEMETRY=1, **settings)

        def fewbits(*arguments):
            return python("-m", "fewbits", *arguments, "-f", "mxfp4")

        server.python = python
        server.analyze = lambda source: fewbits("analyze", source, "-o", "report.json")
        server.export = lambda source, *options: fewbits("quantize", source, "-o", "out", *options)
        yield server
        server.shutdown()


@pytest.mark.quick_cases("org/sharded")
@pytest.mark.parametrize("source", ["org/sharded", "org/sharded@v1"])
def test_only_what_is_needed_is_fetched_and_it_then_works_offline(hub, tmp_path, source):
    done = hub.analyze(source)
    assert (done.returncode, done.stderr) == (0, "")
    assert hub.fetched == {"model.safetensors.index.json", "first.safetensors", "second.safetensors", "config.json"}
    online = json.loads((tmp_path / "report.json").read_text())
    assert ([row["name"] for row in online["rows"]], online["revision"]) == (["first", "second"], COMMIT)

    hub.shutdown()
    hub.server_close()
    assert "the copy in its cache" in hub.analyze(source).stdout
    assert json.loads((tmp_path / "report.json").read_text())["rows"] == online["rows"]


def test_one_file_of_several(hub):
    assert hub.analyze("org/several/q4/b.gguf@v1").returncode == 0 and hub.fetched == {"q4/b.gguf"}


@pytest.mark.quick_cases("org/typo-*", "org/empty-*")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("org/typo", "not a file or folder here, and was not found"),
        ("org/sharded@v2", "no revision v2"),
        ("org/empty", "has no safetensors, GGUF"),
        ("org/several", "name one, as in org/several/a.gguf"),
        ("org/several/d.gguf", "org/several has no d.gguf"),
        ("org/unreachable", "cannot be reached"),
    ],
)
def test_one_line_names_the_cause(hub, source, cause):
    if "unreachable" in source:
        hub.shutdown()
        hub.server_close()
    done = hub.analyze(source)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def always(status, code=None, steps=("listing", "HEAD", "GET")):
    return {step: [(status, code)] * 100 for step in steps}


@pytest.mark.slow
def test_a_cached_model_costs_one_request_and_follows_a_new_commit(hub, tmp_path):
    hub.analyze("org/sharded")
    hub.requests.clear()
    assert hub.analyze("org/sharded").returncode == 0 and len(hub.requests) == 1
    hub.commit = "f00d" * 10
    hub.analyze("org/sharded")
    assert json.loads((tmp_path / "report.json").read_text())["revision"] == hub.commit


@pytest.mark.slow
def test_the_cache_serves_when_the_token_has_expired_or_the_hub_stays_busy(hub):
    hub.analyze("org/sharded")
    for status, cause in ((401, "refused access"), (503, "out of reach")):
        hub.faults = always(status)
        done = hub.analyze("org/sharded")
        assert (done.returncode, done.stderr) == (0, "") and cause in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    hub.faults = {step: [(status, None)] for step in ("listing", "tree", "HEAD", "GET")}
    done = hub.analyze("org/sharded")
    assert (done.returncode, done.stderr) == (0, "") and not any(hub.faults.values())


@pytest.mark.quick_cases("GatedRepo-listing")
@pytest.mark.parametrize(("code", "step"), [("GatedRepo", "listing"), ("GatedRepo", "HEAD"), (None, "HEAD")])
def test_a_gated_model_says_how_to_get_access(hub, code, step):
    hub.faults = always(403, code, [step])
    done = hub.analyze("org/sharded")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"accept its terms at http://127.0.0.1:{hub.server_port}/org/sharded" in done.stderr


@pytest.mark.slow
def test_an_export_fetches_the_side_files_that_it_copies(hub, tmp_path):
    assert hub.export("org/tiny").returncode == 0
    expected = REPOSITORIES["org/tiny"].keys() - NOT_SIDE_FILES.keys() | {"README.md"}
    assert hub.fetched == files_in(tmp_path / "out").keys() == expected
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("org/tiny", "quantized")
    assert "fewbits quantize org/tiny@" in card.text


def test_a_gguf_for_a_folder_is_refused_before_it_is_downloaded(hub):
    done = hub.export("org/several/q4/b.gguf@v1")
    assert done.returncode == 2 and "ends in .gguf" in done.stderr and not hub.fetched


def test_an_adapter_is_refused_before_it_is_downloaded(hub):
    done = hub.export("org/adapter")
    assert done.returncode == 2 and "merge_and_unload" in done.stderr and not hub.fetched


@pytest.mark.quick_cases("*does not convert")
@pytest.mark.parametrize(
    ("options", "cause"), [(("--target", "gguf"), "does not convert"), (("--text", "auto"), "not a causal")]
)
def test_an_unsupported_family_is_refused_before_it_is_downloaded(hub, options, cause):
    done = hub.export("org/bert", *options)
    assert done.returncode == 2 and cause in done.stderr and hub.fetched == {"config.json"}


def test_too_long_a_context_is_refused_before_the_weights_are_downloaded(hub):
    options = "--size", "9GB", "--context", "100000", "-o", "out.gguf"
    done = hub.python("-m", "fewbits", "quantize", "org/tiny", *options)
    assert done.returncode == 2 and "is beyond the context" in done.stderr and hub.fetched == {"config.json"}


def test_a_repository_of_one_gguf_is_refused_for_a_folder_before_it_is_downloaded(hub):
    done = hub.export("org/gguf")
    assert done.returncode == 2 and "org/gguf is a GGUF" in done.stderr and not hub.fetched


@pytest.mark.slow
def test_the_converter_tries_the_tokenizer_before_the_weights_are_downloaded(hub, monkeypatch):
    files = {path.name: path.read_bytes() for path in folder_of("qwen3-next").iterdir()}
    monkeypatch.setitem(REPOSITORIES, "org/toy", files)
    done = hub.export("org/toy", "--target", "gguf", "--llama-cpp", LLAMA_CPP)
    assert done.returncode == 2 and "tokenizer of org/toy: BPE pre-tokenizer was not recognized" in done.stderr
    assert "tokenizer.json" in hub.fetched and "model.safetensors" not in hub.fetched


@pytest.mark.slow
def test_a_cached_model_without_its_tokenizer_is_not_exported(hub, tmp_path):
    assert hub.analyze("org/tiny").returncode == 0
    hub.faults = always(503)
    done = hub.export("org/tiny")
    assert done.returncode == 2 and "has no tokenizer" in done.stderr and not (tmp_path / "out").exists()


def cached(tmp_path, pattern):
    (path,) = tmp_path.glob(f"models--*/{pattern}")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("has_list_of_files", [True, False])
def test_a_model_with_a_missing_shard_is_refused_offline(hub, tmp_path, has_list_of_files):
    hub.analyze("org/sharded")
    cached(tmp_path, "snapshots/*/second.safetensors").unlink()
    if not has_list_of_files:
        shutil.rmtree(cached(tmp_path, "trees"))
    hub.faults = always(503)
    done = hub.analyze("org/sharded")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "the cached copy of org/sharded has no second.safetensors" in done.stderr


@pytest.mark.slow
def test_a_whole_model_offline_needs_every_file_that_a_loader_reads_but_no_licence(hub, tmp_path):
    program = """
from fewbits._checkpoints import open_source
print(open_source("org/tiny", whole_model=True, check_outline=lambda outline: None).notes)
"""
    assert hub.python("-c", program).returncode == 0
    hub.faults = always(503)
    cached(tmp_path, "snapshots/*/LICENSE").unlink()
    assert "never downloaded" in hub.python("-c", program).stdout
    cached(tmp_path, "snapshots/*/1_Pooling/config.json").unlink()
    assert "has no 1_Pooling/config.json" in hub.python("-c", program).stderr


@pytest.mark.slow
def test_an_update_that_is_cut_off_leaves_the_older_copy_in_use(hub, tmp_path, monkeypatch):
    hub.analyze("org/sharded")
    hub.commit = "f00d" * 10
    monkeypatch.setitem(REPOSITORIES["org/sharded"], "second.safetensors", save({"second": gaussian(4, 32)}))
    hub.faults = always(404, steps=["GET"])
    assert "cannot download second.safetensors" in hub.analyze("org/sharded").stderr
    hub.faults = always(503)
    assert hub.analyze("org/sharded").returncode == 0
    assert json.loads((tmp_path / "report.json").read_text())["revision"] == COMMIT

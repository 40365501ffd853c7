"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.numpy import save

from support import gaussian, run_python

COMMIT = "c0ffee00" * 5
WEIGHTS = {name: save({name: gaussian(2, 32)}) for name in ("first", "second")}
#: One float32 tensor, "w", of 1 x 32 zeros.
GGUF = struct.pack("<4sIQQQ1sIQQIQ", b"GGUF", 3, 1, 0, 1, b"w", 2, 32, 1, 0, 0).ljust(96 + 128, b"\0")
REPOSITORIES = {
    "org/sharded": {
        "model.safetensors.index.json": json.dumps({"weight_map": {n: f"{n}.safetensors" for n in WEIGHTS}}).encode(),
        **{f"{name}.safetensors": content for name, content in WEIGHTS.items()},
        "config.json": b"{}",
        "consolidated.safetensors": b"not wanted",
        "pytorch_model.bin": b"not wanted",
    },
    "org/empty": {"README.md": b""},
    "org/several": {"a.gguf": b"not wanted", "q4/b.gguf": GGUF, "c.gguf": b"not wanted"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files, revision = REPOSITORIES.get("/".join(parts[:2])), parts[3] if len(parts) > 3 else "main"
        fault = "RepoNotFound" if files is None else None if revision in ("main", "v1", COMMIT) else "RevisionNotFound"
        if fault:
            body = b"{}"
        elif self.path.startswith("/api"):
            body = json.dumps({"id": "id", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
        else:
            body = files["/".join(parts[4:])]
            self.server.fetched.add("/".join(parts[4:]))
        self.send_response(404 if fault else 200)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": fault} if fault else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def analyze(source):
            endpoint = f"http://127.0.0.1:{server.server_port}"
            settings = {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 0}
            arguments = ["-m", "fewbits", "analyze", source, "-f", "mxfp4", "-o", "report.json"]
            return run_python(*arguments, cwd=tmp_path, no_proxy="127.0.0.1", HF_HUB_DISABLE_TELEMETRY=1, **settings)

        server.analyze = analyze
        yield server
        server.shutdown()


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

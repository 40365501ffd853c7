"""The process that holds llama.cpp. The functions that it is sent are the standard library's, or run by `exec`."""

import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from fewbits._engines.llama_cpp.process import LlamaCppError, in_llama_cpp, start_early, stop_idle_processes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

WORKING = """
import os, time
from fewbits._engines.llama_cpp.server import report_progress
report_progress(os.getpid(), 0)
time.sleep(600)
"""


def running(program):
    return partial(exec, program, {})


def test_one_process_serves_many_calls_and_what_it_prints_is_no_reply():
    start_early()
    child = in_llama_cpp("m.gguf", os.getpid)
    assert in_llama_cpp("m.gguf", partial(os.write, 1, b"noise")) == 5
    assert in_llama_cpp("m.gguf", os.getpid) == child != os.getpid()


@pytest.mark.parametrize(
    ("program", "kind", "message"),
    [
        (
            "import os; os.write(2, b'loading\\n/build/ggml.c:12: GGML_ASSERT(n > 0) failed\\n'); os.abort()",
            LlamaCppError,
            r"^llama.cpp aborted on m.gguf: GGML_ASSERT\(n > 0\) failed$",
        ),
        ("import os; os.kill(os.getpid(), 9)", LlamaCppError, "killed while it ran m.gguf, .* lack of memory$"),
        ("open('/no/such/file')", FileNotFoundError, "/no/such/file"),
        ("{}['key']", RuntimeError, "(?s)in llama.cpp's process:.*Traceback.*KeyError"),
    ],
    ids=["abort", "kill", "bad input", "our fault"],
)
def test_a_failure_is_an_exception_here(program, kind, message):
    child = in_llama_cpp("m.gguf", os.getpid)
    with pytest.raises(kind, match=message):
        in_llama_cpp("m.gguf", running(program))
    assert not psutil.pid_exists(child)


def test_ctrl_c_is_the_parents_to_handle_and_ends_the_work():
    child = in_llama_cpp("m.gguf", os.getpid)
    os.kill(child, signal.SIGINT)
    assert in_llama_cpp("m.gguf", os.getpid) == child

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_llama_cpp("m.gguf", running(WORKING), interrupt)
    assert not psutil.pid_exists(child)


def test_the_work_ends_with_its_parent():
    program = f"""
import os, sys
from functools import partial
from fewbits._engines.llama_cpp.process import in_llama_cpp
def die(child, _):
    print(child, flush=True)
    sys.stdin.read()
    os.kill(os.getpid(), 9)
in_llama_cpp("m.gguf", partial(exec, {WORKING!r}, dict()), die)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
    assert parent.returncode == -signal.SIGKILL
    for _ in range(600):
        # In a container, nobody may collect an orphan.
        if not psutil.wait_procs([child], 0.1)[1] or child.status() == psutil.STATUS_ZOMBIE:
            return
    child.kill()
    pytest.fail("the child outlived its parent")


def test_nothing_is_imported_from_the_working_folder(tmp_path, monkeypatch):
    for name in ("llama_cpp", "numpy", "queue"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    stop_idle_processes()
    assert in_llama_cpp("m.gguf", os.getcwd) == str(tmp_path)
    assert not (tmp_path / "imported").exists()


def test_an_entry_of_sys_path_that_python_ignores_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    stop_idle_processes()
    assert str(tmp_path) not in in_llama_cpp("m.gguf", partial(os.getenv, "PYTHONPATH"))


def test_what_python_prints_as_it_starts_is_no_reply(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    stop_idle_processes()
    assert in_llama_cpp("m.gguf", partial(abs, -1)) == 1


def test_a_library_that_reads_stdin_takes_no_request():
    assert in_llama_cpp("m.gguf", partial(os.read, 0, 1)) == b""


def test_an_idle_process_does_not_outlast_its_choice_of_gpu(monkeypatch):
    child = in_llama_cpp("m.gguf", os.getpid)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert in_llama_cpp("m.gguf", partial(os.getenv, "CUDA_VISIBLE_DEVICES")) == "7"
    assert not psutil.pid_exists(child)

"""A checkout of llama.cpp, whose converter runs in a process of its own. `program.py` is the other end."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._export.converter.view import View
from fewbits._files import NO_ROOM
from fewbits._targets.gguf.needs_converter import commands_for_converter
from fewbits._words import printable

_SCRIPT = "convert_hf_to_gguf.py"
_PACKAGES = ("conversion", "gguf-py/gguf")
_PROGRAM = Path(__file__).with_name("program.py")
_SECONDS_BETWEEN_REPORTS = 0.2
_LONGEST_CAUSE = 300
#: By module, where pip knows it by another name.
_TO_INSTALL = {"torch": "'fewbits[torch]'", "transformers": "'fewbits[torch]'", "google": "protobuf", "yaml": "pyyaml"}
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
    # It lists a model's chat templates in the order of a set, and kept work is for one file's exact bytes.
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
}
_UNSET = ("NO_LOCAL_GGUF", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "HF_TOKEN")


class Job(NamedTuple):
    #: The names of the files to write. The projector is not written if the converter has none for the model.
    model: str | None = None
    projector: str | None = None
    float_type: str = "bf16"
    #: Whether the weights hold a draft layer. A fine-tune's config often states one that was dropped.
    has_draft: bool = False
    #: A trial has no weights, and writes only keys. It fails only for what would fail with the weights too.
    is_trial: bool = False


class Converter:
    def __init__(self, folder: str | os.PathLike[str], named_by: str) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self._name = f"{named_by} {os.fspath(folder)}"

    def check_is_there(self) -> None:
        for part in (_SCRIPT, *_PACKAGES):
            if not (self.folder / part).exists():
                commands, folder = commands_for_converter()
                raise FileNotFoundError(
                    f"{self._name} is no recent checkout of llama.cpp: it has no {part}. "
                    f"Name {folder} instead, after: {commands}"
                )

    def source_files(self) -> list[Path]:
        modules = (path for package in _PACKAGES for path in (self.folder / package).glob("*.py"))
        return [self.folder / _SCRIPT, *sorted(modules)]

    def run(self, label: str, view: View, job: Job, output: Path, report: Callable[[], object] | None = None) -> None:
        """Write the job's files into the folder `output`. `report` is called now and then."""
        environment = {name: value for name, value in os.environ.items() if name not in _UNSET} | _SETTINGS
        with tempfile.TemporaryDirectory() as neutral, tempfile.TemporaryFile() as log:
            failure = Path(neutral, "failure.json")
            paths = {"checkout": self.folder, "view": view.folder, "output": output, "failure": failure}
            orders = job._asdict() | {name: str(path) for name, path in paths.items()}
            command = [sys.executable, "-P", str(_PROGRAM), json.dumps(orders)]
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=neutral, env=environment
            ) as process:
                status = _wait_for(process, report)
            if failure.exists():
                raise self._error(json.loads(failure.read_bytes()), label, view, output)
            if status != 0:
                log.seek(0)
                raise ValueError(f"llama.cpp's converter {_how_it_ended(status, log.read())}, on {label}")

    def _error(self, failure: dict[str, Any], label: str, view: View, output: Path) -> Exception:
        step = failure["step"]
        cause = printable(" ".join(failure["cause"].replace(str(view.folder), label).split())[:_LONGEST_CAUSE])
        if failure["errno"] in NO_ROOM:
            return OSError(failure["errno"], f"{os.strerror(failure['errno'])} for the converter", str(output.parent))
        if module := failure["module"]:
            package = _TO_INSTALL.get(module, module)
            return ImportError(f"llama.cpp's converter needs {module}. Install it with: pip install {package}")
        if step == "start":
            return ValueError(f"the converter of {self._name} cannot start: {cause}")
        if step == "architecture":
            return ValueError(f"the converter of {self._name} cannot convert {label}: {cause}. A newer one may.")
        if step == "tokenizer" and view.lacks_tokenizer_code:
            return ValueError(
                f"llama.cpp's converter cannot read the tokenizer of {label} without the model's own code, which "
                f"fewbits never runs. If you trust that code, run {_SCRIPT} yourself, and quantize its file."
            )
        if step == "projector":
            return ValueError(
                f"llama.cpp's converter failed on the projector of {label}: {cause.removesuffix('.')}. "
                "For the language model alone, add --no-mmproj."
            )
        subject = f"the tokenizer of {label}" if step == "tokenizer" else label
        return ValueError(f"llama.cpp's converter failed on {subject}: {cause}")


def _wait_for(process: "subprocess.Popen[bytes]", report: Callable[[], object] | None) -> int:
    try:
        while True:
            if report is not None:
                report()
            if process.returncode is not None:
                return process.returncode
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_REPORTS)
    finally:
        process.kill()
        process.wait()


def _how_it_ended(status: int, log: bytes) -> str:
    if os.name == "posix" and status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    last_line = log.decode(errors="replace").strip().rpartition("\n")[2]
    return f"ended with status {status} ({printable(last_line[:_LONGEST_CAUSE])})"

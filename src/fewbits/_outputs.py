"""Check where a report or plan is to be saved. It may replace an earlier one, but never an input or a model's file."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fewbits._file_names import ADAPTER_CONFIG, CONFIG, SENTENCE_MODULES, is_loader_file, is_weights
from fewbits._files import check_folder

_Path = str | os.PathLike[str]
#: How a report, a plan written by us or by hand, and visq's JSON begin.
_OUR_JSON = re.compile(r'"fewbits":\s*"|"version":\s*[\d.]+\s*,.*"(rows|tensors)":\s*\[|"colorscheme":\s*\[', re.DOTALL)
#: No model needs a file of these kinds.
_REPORT_SUFFIXES = (".html", ".csv", ".dot")


def check_output(path: _Path, *inputs: _Path | None) -> Path:
    """Raise now if writing there would fail or destroy something. An input is a file, a folder, a hub id or None."""
    destination = check_folder(path)
    sources = [Path(os.path.expanduser(source)) for source in inputs if source]
    if reason := _reason_to_protect(destination, sources):
        raise ValueError(f"cannot write {path}: it is {reason}. Name another file.")
    return destination


def _reason_to_protect(destination: Path, sources: list[Path]) -> str | None:
    # A link is written through, so both its own name and its target's count.
    paths = Path(os.path.abspath(destination)), Path(os.path.realpath(destination))
    if not destination.is_file():
        is_reserved = any(_has_a_reserved_name(path) and _holds_a_model(path.parent) for path in paths)
        return "a name that the model in that folder would load" if is_reserved else None
    for source in sources:
        if os.path.isfile(source) and source.samefile(destination):
            return f"the input {source}"
    with destination.open("rb") as file:
        head = file.read(4096)
    text = head.decode(json.detect_encoding(head), errors="replace")
    if _OUR_JSON.search(text) and "\0" not in text:
        return None
    if "\0" in text or any(is_weights(path.name) for path in paths):
        return "a checkpoint or another binary file"
    if any(map(_has_a_reserved_name, paths)):
        return "a model's configuration or tokenizer"
    if not head or paths[1].suffix.lower() in _REPORT_SUFFIXES:
        return None
    for path in paths:
        if any(folder.name.startswith("models--") for folder in path.parents):
            return "a model's file in the hub's cache"
        # One level down are the likes of 1_Pooling/ and additional_chat_templates/.
        for folder in path.parents[:2]:
            if (folder / CONFIG).is_file() and _holds_a_model(folder):
                return f"a file of the model in {folder}"
    for source in sources:
        if any(os.path.isfile(file) and file.samefile(destination) for file in _files_read_with(source)):
            return f"a file of the input {source}"
    return None


def _has_a_reserved_name(path: Path) -> bool:
    return is_weights(path.name) or is_loader_file(path.name) or path.name in (ADAPTER_CONFIG, SENTENCE_MODULES)


def _holds_a_model(folder: Path) -> bool:
    return any(is_weights(path.name) for path in folder.glob("*"))


def _files_read_with(source: Path) -> Iterator[Path]:
    if os.path.isdir(source):
        yield from source.glob("*")
        yield from source.glob("*/*")
    elif os.path.isfile(source):
        yield from filter(_has_a_reserved_name, source.parent.glob("*"))

"""The files of a model's own code, found by reading it. It is never run.

Patterns, not `ast`, find the imports: the code may be for a newer Python than this one.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from fewbits._file_names import CONFIG, SENTENCE_MODULES, is_settings_file
from fewbits._files import read_json

#: transformers looks for these by name.
_CUSTOM_GENERATE = ("custom_generate/generate.py", "custom_generate/requirements.txt")
_CLASS_REFERENCE = re.compile(r"([\w./-]+)\.\w+")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]*(\([^)]*\)|(?:\\\n|.)*)", re.MULTILINE)
#: Where code names a file of its own folder: as a tokenizer's vocabulary, or to be found beside the weights.
_NAMES_A_FILE = re.compile(
    r"""(?:vocab|merges)\w*[ \t]*(?::[^=\n]*)?=\s*(?:\{[^}]*\}|["'].*)"""
    r"""|(?:cached_file|hf_hub_download)\([^)]*\)|name_or_path,\s*["'].*""",
    re.IGNORECASE,
)
_STRING = re.compile(r"""["']([\w./-]+)["']""")


def custom_code_files(names: Collection[str], fetch: Callable[[str], Path]) -> set[str]:
    """Choose from `names` the modules that the settings name, those that they import, and the data that they read."""
    if not any(name.endswith(".py") for name in names):
        return set()
    waiting = [*_CUSTOM_GENERATE, *_named_modules(names, fetch)]
    found: set[str] = set()
    while waiting:
        name = waiting.pop()
        if name in found or name not in names:
            continue
        found.add(name)
        if name.endswith(".py"):
            code = fetch(name).read_text(encoding="utf-8", errors="replace")
            waiting += _imported(code, posixpath.dirname(name))
            waiting += _data_files(code)
    return found


def _named_modules(names: Collection[str], fetch: Callable[[str], Path]) -> Iterator[str]:
    references: list[str] = []
    for name in names:
        if name == SENTENCE_MODULES:
            references += _strings_under(read_json(fetch(name)), "type")
        elif is_settings_file(name):
            settings = read_json(fetch(name))
            references += _strings_under(settings, "auto_map")
            if name == CONFIG:
                references += _strings_under(settings, "impl")
    for reference in references:
        # "repository--module.Class" is loaded from that repository, but from this folder once that part is taken off.
        if match := _CLASS_REFERENCE.fullmatch(reference.rpartition("--")[2]):
            yield from _files_of_module("", match[1])


def _strings_under(document: Any, key: str, is_inside: bool = False) -> Iterator[str]:
    """Yield the strings at any depth below any entry with this key."""
    if isinstance(document, dict):
        for name, value in document.items():
            yield from _strings_under(value, key, is_inside or name == key)
    elif isinstance(document, list):
        for value in document:
            yield from _strings_under(value, key, is_inside)
    elif isinstance(document, str) and is_inside:
        yield document


def _imported(code: str, package: str) -> Iterator[str]:
    for dots, module, imported in _RELATIVE_IMPORT.findall(code):
        start = posixpath.join(package, *[".."] * (len(dots) - 1))
        yield from _files_of_module(start, module)
        # What is imported from a package may be a module too.
        for member in re.findall(r"\w+", re.sub(r"#.*|\bas\s+\w+", "", imported)):
            yield from _files_of_module(start, f"{module}.{member}")


def _files_of_module(package: str, module: str) -> Iterator[str]:
    """Yield every file that importing the module could run, whether or not it exists."""
    path = package
    for part in filter(None, module.split(".")):
        path = posixpath.normpath(posixpath.join(path, part))
        yield f"{path}/__init__.py"
    yield f"{path}.py"


def _data_files(code: str) -> list[str]:
    return [posixpath.normpath(name) for use in _NAMES_A_FILE.findall(code) for name in _STRING.findall(use)]

"""Whether the actual has the files that the reference is loaded with, and the same in them.

Only the reference's files count, since of a model on the hub just some may have been downloaded.
"""

import filecmp
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fewbits._analysis.differences.config import SETTINGS
from fewbits._analysis.differences.difference import Difference, are_equal, contrast
from fewbits._analysis.differences.folder_tokenizers import is_tokenizer_file
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.custom_code import custom_code_files
from fewbits._checkpoints.local_paths import settings_without_paths
from fewbits._checkpoints.model_files import needed_files
from fewbits._checkpoints.side_files import file_names, is_licence
from fewbits._file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    SENTENCE_MODULES,
    is_adapter_weights,
    is_loader_file,
    is_settings_file,
)
from fewbits._files import read_json
from fewbits._report.gaps import DIFFERS, NOT_COMPARED
from fewbits._targets.gguf.tokenizer_files import optional_json

_AUTO_MAP = "auto_map"
_PROCESSOR = "processor_config.json"
#: transformers 5 saves these inside the processor's file, under these keys, and reads them from there first.
_NESTED = {
    "preprocessor_config.json": ("feature_extractor", "image_processor"),
    "video_preprocessor_config.json": ("video_processor",),
    "audio_tokenizer_config.json": ("audio_tokenizer",),
}
_CLASS_NAME = re.compile(r"\w*(_type|_class|_version)|__version__")


def file_differences(reference: Checkpoint, folders: tuple[Path, Path]) -> list[Difference]:
    """`folders` are the reference's and the actual's."""
    differences = [*_in_auto_maps(folders)]
    weights = {file.name for file in reference.files}
    for name in dict.fromkeys([*_NESTED, *needed_files(reference)]):
        if not (is_licence(name) or name in weights or _is_compared_elsewhere(name)):
            differences += _in_file(name, *folders)
    return list(dict.fromkeys(differences))


def adapter_differences(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    expected = _adapter_files(reference)
    found = _adapter_files(actual)
    # Without its weights, there is no adapter of the reference's for the actual to have lost.
    if not found and not any(map(is_adapter_weights, expected)):
        return []
    if expected.keys() == found.keys() and all(_are_copies(expected[name], found[name]) for name in found):
        return []
    side = "actual" if found else "reference"
    return [Difference(ADAPTER_CONFIG, NOT_COMPARED, f"transformers applies the adapter beside the {side}'s weights")]


def _adapter_files(checkpoint: Checkpoint) -> dict[str, Path]:
    folder = checkpoint.folder
    if folder is None or checkpoint.gguf is not None or not (folder / ADAPTER_CONFIG).is_file():
        return {}
    return {
        path.name: path for path in folder.iterdir() if path.name == ADAPTER_CONFIG or is_adapter_weights(path.name)
    }


def _is_compared_elsewhere(name: str) -> bool:
    """By what they do, since one tokenizer or template can be saved as different files."""
    return name == "generation_config.json" or is_tokenizer_file(name) or (is_loader_file(name) and "template" in name)


def _holds_settings(name: str) -> bool:
    return is_settings_file(posixpath.basename(name)) and name != SENTENCE_MODULES


def _in_file(name: str, reference: Path, actual: Path) -> Iterator[Difference]:
    if _holds_settings(name):
        yield from _in_settings(name, reference, actual)
    elif not (actual / name).is_file():
        if not (_takes_code_from_the_hub(actual) and _is_code_for_auto_map(name, reference)):
            yield _lost(name)
    elif name.endswith(".py"):
        if (reference / name).read_bytes().splitlines() != (actual / name).read_bytes().splitlines():
            yield Difference(name, DIFFERS, "the model's code is not the same")
    elif name.endswith(".json"):
        if _content(reference / name) != _content(actual / name):
            yield Difference(name, DIFFERS, "its content is not the same")
    elif not _are_copies(reference / name, actual / name):
        yield Difference(name, NOT_COMPARED, "it is not a copy of the reference's")


def _lost(name: str) -> Difference:
    return Difference(name, DIFFERS, "the actual lacks this file")


def _are_copies(first: Path, second: Path) -> bool:
    return filecmp.cmp(first, second, shallow=False)


def _content(path: Path) -> Any:
    content = read_json(path)
    if path.name == SENTENCE_MODULES and isinstance(content, list):
        # sentence-transformers has moved its classes between packages.
        modules = [module for module in content if isinstance(module, dict)]
        return [(module.get("path"), str(module.get("type")).rpartition(".")[2]) for module in modules]
    return settings_without_paths(content) if isinstance(content, dict) else content


def _in_settings(name: str, reference: Path, actual: Path) -> Iterator[Difference]:
    expected = _settings(reference, name)
    found = _settings(actual, name)
    if found or (actual / name).is_file():
        yield from _in_shared_keys(expected, found)
        return
    if name == _PROCESSOR:
        # Older releases write this file only for settings of the processor's own.
        nested = {key for keys in _NESTED.values() for key in keys}
        expected = {key: value for key, value in expected.items() if not (key in nested or _CLASS_NAME.fullmatch(key))}
    if expected:
        yield _lost(name)


def _settings(folder: Path, name: str) -> dict[str, Any]:
    """As an export would have them, from wherever transformers reads them."""
    settings: dict[str, Any] = {}
    for key in _NESTED.get(name, ()):
        if isinstance(part := optional_json(folder / _PROCESSOR).get(key), dict):
            settings |= part
    return settings_without_paths(settings or optional_json(folder / name))


def _in_shared_keys(reference: dict[str, Any], actual: dict[str, Any]) -> Iterator[Difference]:
    """Each release of their libraries writes other keys into these files."""
    for key, expected in reference.items():
        found = actual.get(key)
        if expected is None or found is None or _CLASS_NAME.fullmatch(key):
            continue
        if key == _AUTO_MAP:
            yield from _in_auto_map(expected, found)
        elif isinstance(expected, dict) and isinstance(found, dict):
            yield from _in_shared_keys(expected, found)
        elif isinstance(expected, dict) == isinstance(found, dict) and not are_equal(expected, found):
            yield Difference(key, DIFFERS, contrast(expected, found), (SETTINGS,))


def _in_auto_maps(folders: tuple[Path, Path]) -> Iterator[Difference]:
    for name in (CONFIG, "tokenizer_config.json"):
        if all((folder / name).is_file() for folder in folders):
            yield from _in_auto_map(*(_settings(folder, name).get(_AUTO_MAP) for folder in folders))


def _in_auto_map(reference: Any, actual: Any) -> Iterator[Difference]:
    """Saving a model may add entries, and may put the repository of its code before a class."""
    expected = _classes(reference)
    found = _classes(actual)
    for key in expected or found:
        pair = expected.get(key), found.get(key)
        if not _are_the_same_class(*pair):
            yield Difference(_AUTO_MAP, DIFFERS, f"{key} is {contrast(*pair)}", (SETTINGS,))
            return


def _classes(auto_map: Any) -> dict[str, str]:
    """A tokenizer has a slow and a fast class, of which the last is loaded. Old files list only those."""
    entries = auto_map if isinstance(auto_map, dict) else {"AutoTokenizer": auto_map}
    classes = {}
    for key, value in entries.items():
        for name in filter(None, value if isinstance(value, list) else [value]):
            classes[key] = str(name)
    return classes


def _are_the_same_class(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    return first == second or first.endswith(f"--{second}") or second.endswith(f"--{first}")


def _takes_code_from_the_hub(folder: Path) -> bool:
    """Whether each class is named as "repository--module.Class"."""
    names = [path.name for path in folder.iterdir() if _holds_settings(path.name)]
    classes = [each for name in names for each in _classes(_settings(folder, name).get(_AUTO_MAP)).values()]
    return bool(classes) and all("--" in each for each in classes)


def _is_code_for_auto_map(name: str, folder: Path) -> bool:
    """Other code, such as a module of sentence-transformers, is always read from the model's own folder."""
    without_settings = {each for each in file_names(folder) if not _holds_settings(each)}
    return name.endswith(".py") and name not in custom_code_files(without_settings, folder.joinpath)

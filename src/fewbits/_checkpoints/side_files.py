"""Which of the files around a model's weights it needs. The same rule serves a folder and a hub repository.

An export is made to be published, and a model's folder may hold anything. So a file is chosen only for a known reason.
"""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

from fewbits._checkpoints.custom_code import custom_code_files
from fewbits._file_names import CONFIG, SENTENCE_MODULES, is_loader_file, is_sentence_transformers_file
from fewbits._files import read_json

#: A subfolder with more files than this is a data set or an environment, so it is listed no further.
_MOST_FILES = 2000
#: "LICENSE" in capitals may have other words around it. In lower case it may be about anything, as license_server.txt.
_LICENCE = re.compile(
    r"(?!(?i:.*(key|token|secret)))"
    r"((?i:licen[cs]es?|notices?|copying|use_policy)|([\w -]+[ _-])?(LICEN[CS]ES?|NOTICES?|COPYING)([ _-][\w -]+)?)"
    r"(\.\d+|\.[A-Z][A-Za-z-]+)?(?i:\.(txt|md|rst|pdf))?"
    r"|LICENSES/[\w.+-]+\.txt"
)
#: Bark's voices, wav2vec2's language model, Qwen Omni's speakers, WeatherNext's mask, and the heads that vLLM reads.
_OF_ONE_FAMILY = re.compile(
    r"speaker_embeddings_path\.json|speaker_embeddings/.*_prompt\.npy"
    r"|alphabet\.json|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))"
    r"|spk_dict\.pt|attention_mask\.safetensors|(decision|joint_head)_config\.json"
)
_PART_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def choose_side_files(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Choose the files that a loader reads and the licences, but not config.json. `fetch` gives a file's path."""
    chosen = set(filter(is_loader_file, names))
    # Weights without a configuration may lie anywhere, such as among a user's downloads.
    if CONFIG in names:
        chosen.update(filter(is_sentence_transformers_file, names))
        chosen.update(filter(is_licence, names))
        chosen.update(filter(_OF_ONE_FAMILY.fullmatch, names))
        chosen.update(_files_of_parts(names, fetch))
        chosen.update(custom_code_files(names, fetch))
    return sorted(chosen - {CONFIG})


def is_licence(name: str) -> bool:
    return _LICENCE.fullmatch(name) is not None


def file_names(folder: Path) -> set[str]:
    """List the folder's files, relative to it, without hidden ones."""
    paths: list[Path] = []
    for entry in folder.iterdir():
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            paths += islice(_files_under(entry), _MOST_FILES)
        else:
            paths.append(entry)
    names = {path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)}
    # A broken link to a tokenizer is listed, so that it is reported and not passed over.
    return names | {path.name for path in folder.iterdir() if is_loader_file(path.name) and not path.exists()}


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
        yield from (Path(parent, name) for name in names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX")


def _files_of_parts(names: Collection[str], fetch: Callable[[str], Path]) -> Iterator[str]:
    """Yield the files of sentence-transformers' modules and of a processor's other tokenizers, weights included."""
    modules = _module_folders(fetch(SENTENCE_MODULES)) if SENTENCE_MODULES in names else set()
    for name in names:
        folder, _, inside = name.partition("/")
        if not inside or not (folder in modules or folder.endswith("tokenizer")):
            continue
        parent, file = posixpath.split(name)
        if file == "pytorch_model.bin" and f"{parent}/model.safetensors" in names:
            continue
        if file in _PART_WEIGHTS or is_loader_file(file) or is_sentence_transformers_file(file):
            yield name


def _module_folders(path: Path) -> set[str]:
    """Name the subfolders that sentence-transformers loads after the model, such as 1_Pooling and 2_Dense."""
    modules = read_json(path)
    if not isinstance(modules, list):
        return set()
    paths = [module.get("path") for module in modules if isinstance(module, dict)]
    return {posixpath.normpath(path).partition("/")[0] for path in paths if isinstance(path, str)}

"""Which of the files around a model's weights go with an export. The same rule serves a folder and a hub repository.

Custom code and other libraries read files that no list could name, so everything goes except what is known not to.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from fewbits._file_names import ADAPTER_CONFIG, CONFIG, SENTENCE_MODULES, is_loader_file, is_training_state, is_weights
from fewbits._files import read_json

#: A file or subfolder that no loader is known to need is left behind if it has more bytes or files than this.
_LARGEST, _MOST_FILES = 50_000_000, 1000
_LICENCE = re.compile(r".*(licen[cs]e|notice|copying|use_policy).*", re.IGNORECASE)
#: These describe the weights as they were, so they would be wrong beside new ones.
_STALE = re.compile(
    rf"{ADAPTER_CONFIG}|(hf_)?quant(ize|ization)?_config\.json|recipe\.ya?ml|params\.json|checklist\.chk|SHA\d+SUMS"
)
#: The model card with its pictures, data sets, archives, logs, reports and leftovers.
_UNRELATED = re.compile(
    r"readme(\W.*|_.*)?|.*~|.*\.(png|jpe?g|gif|svg|webp|mp[34]|wav|pdf|ipynb|html|dot|csv|jsonl|parquet|arrow"
    r"|zip|tar|t?gz|xz|zst|7z|log|imatrix|pyc|bak|orig|tmp|part|incomplete|lock)",
    re.IGNORECASE,
)
_UNRELATED_FOLDER = re.compile(r"checkpoint-.*|global_step\d+|onnx|openvino|coreml|original|runs|wandb|logs|venv")


def choose_side_files(sizes: Mapping[str, int], fetch: Callable[[str], Path]) -> list[str]:
    """`sizes` has the bytes of each file by name, and `fetch` gives a file's path. config.json is not in the result."""
    if CONFIG not in sizes:
        # Weights without a configuration may lie anywhere, such as among a user's downloads.
        return sorted(filter(is_loader_file, sizes))
    modules = _module_folders(fetch(SENTENCE_MODULES)) if SENTENCE_MODULES in sizes else set()
    chosen: list[str] = []
    subfolders: dict[str, dict[str, int]] = {}
    for name, size in sizes.items():
        if name == CONFIG or any(map(_is_hidden, name.split("/"))):
            continue
        if "/" in name:
            subfolders.setdefault(name.partition("/")[0], {})[name] = size
        elif is_loader_file(name) or (size <= _LARGEST and not is_weights(name) and _belongs(name)):
            chosen.append(name)
    for folder, inside in subfolders.items():
        if folder in modules or not _is_unrelated_folder(folder, inside):
            chosen += [name for name in inside if _belongs(posixpath.basename(name))]
    return sorted(name for name in chosen if not _has_safetensors_twin(name, sizes))


def file_sizes(folder: Path) -> dict[str, int]:
    """By name. A huge subfolder is listed only far enough to tell that it is huge."""
    paths: list[Path] = []
    for entry in folder.iterdir():
        if not _is_hidden(entry.name):
            paths += islice(_files_under(entry), _MOST_FILES + 1) if entry.is_dir() else [entry]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    # A broken link to a tokenizer is listed, so that it is reported and not passed over.
    return sizes | {path.name: 0 for path in folder.iterdir() if is_loader_file(path.name) and not path.exists()}


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
        yield from (Path(parent, name) for name in names)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX")


def _belongs(name: str) -> bool:
    if _LICENCE.fullmatch(name):
        return True
    return not (is_training_state(name) or _STALE.fullmatch(name) or _UNRELATED.fullmatch(name))


def _is_unrelated_folder(folder: str, sizes: Mapping[str, int]) -> bool:
    if folder.endswith("tokenizer"):  # That of a speech or image model has weights of its own.
        return False
    holds_a_model = any(is_weights(name) or posixpath.basename(name) == CONFIG for name in sizes)
    is_big = len(sizes) > _MOST_FILES or sum(sizes.values()) > _LARGEST
    return holds_a_model or is_big or _UNRELATED_FOLDER.fullmatch(folder) is not None


def _has_safetensors_twin(name: str, sizes: Mapping[str, int]) -> bool:
    return name.endswith("/pytorch_model.bin") and f"{posixpath.dirname(name)}/model.safetensors" in sizes


def _module_folders(path: Path) -> set[str]:
    """The subfolders that sentence-transformers loads after the model, such as 1_Pooling and 2_Dense."""
    modules = read_json(path)
    if not isinstance(modules, list):
        return set()
    paths = [module.get("path") for module in modules if isinstance(module, dict)]
    return {posixpath.normpath(path).partition("/")[0] for path in paths if isinstance(path, str)}

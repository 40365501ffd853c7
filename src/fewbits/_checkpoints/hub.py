"""Models on the Hugging Face Hub. Only the files that are needed are downloaded."""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files import KINDS
from fewbits._checkpoints.folder import (
    CONFIG,
    USUAL,
    USUAL_ONNX,
    checkpoint_files,
    is_companion,
    is_index,
    read_file,
    read_folder,
    shards_of,
)
from fewbits._words import cause_of

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?", re.ASCII)
#: One file of a repository that has several models.
_HUB_FILE = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.-]*\.(?:gguf|onnx|pt|pth|bin))(?:@(\S+))?", re.ASCII
)
_FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".json", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".txt")
_TIMEOUT_SECONDS = 10


def is_hub_id(source: str) -> bool:
    if _HUB_FILE.fullmatch(source):
        return not os.path.isdir(source.partition("/")[0])
    return _HUB_ID.fullmatch(source) is not None and not source.lower().endswith(_FILE_SUFFIXES)


def read_hub(source: str, whole_model: bool) -> tuple[Checkpoint, Path]:
    """Also where it now is on this machine."""
    from huggingface_hub import errors, try_to_load_from_cache

    repository, _, revision = source.partition("@")
    file = None
    if named := _HUB_FILE.fullmatch(source):
        repository, file, revision = named.groups("")
    try:
        with _quiet_retries():
            commit, names = _listing(repository, revision)
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"{repository} has no revision {revision} on the Hugging Face Hub") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise _not_found(source) from None
    except Exception as error:  # The HTTP client's own classes differ between releases of the hub package.
        if _status(error) in (401, 403, 404):
            raise _not_found(source) from None
        return _from_cache(source, repository, revision or None, file, error)

    if not file and USUAL_ONNX in names and not checkpoint_files(names, source):
        file = USUAL_ONNX
    wanted = [name for name in names if name == file] if file else checkpoint_files(names, source)
    if not wanted:
        raise FileNotFoundError(f"{repository} has no {file or f'{KINDS} file at the top of its repository'}")
    # Only a download by branch or tag records which commit that means, which is how the cache is searched offline.
    cached = try_to_load_from_cache(repository, wanted[0], revision=revision or None)
    is_current = isinstance(cached, str) and _snapshot(Path(cached), wanted[0]).name == commit
    first = _download(repository, commit if is_current else revision or None, wanted[0])
    folder = _snapshot(first, wanted[0])
    companions = [] if file else [name for name in names if name == CONFIG or (whole_model and is_companion(name))]
    for name in [*wanted[1:], *_named_by(first, wanted[0]), *companions]:
        _download(repository, folder.name, name)
    checkpoint = read_file(first, source) if file else read_folder(folder, source, names)
    checkpoint.revision = folder.name
    return checkpoint, first if file else folder


def _listing(repository: str, revision: str) -> tuple[str, list[str]]:
    """The commit and its files. The hub package's `model_info` takes a tenth of a second to import."""
    from huggingface_hub import constants

    utils: Any = import_module("huggingface_hub.utils")

    utils.validate_repo_id(repository)
    address = f"{constants.ENDPOINT}/api/models/{repository}" + (
        f"/revision/{quote(revision, safe='')}" if revision else ""
    )
    response = utils.get_session().get(address, headers=utils.build_hf_headers(), timeout=_TIMEOUT_SECONDS)
    utils.hf_raise_for_status(response)
    model = response.json()
    return model["sha"], [entry["rfilename"] for entry in model.get("siblings") or ()]


def _snapshot(path: Path, name: str) -> Path:
    """The folder, named after its commit, that a repository's file was put in."""
    return path.parents[name.count("/")]


def _named_by(path: Path, name: str) -> list[str]:
    """The other files that hold this one's tensors."""
    others: list[str] = [*shards_of(path)] if is_index(name) else []
    if name.endswith(".gguf"):
        from fewbits._checkpoints.gguf.read import split_names

        others = [each for each in split_names(path.name) if each != path.name]
    elif name.endswith(".onnx"):
        from fewbits._checkpoints.onnx_file import external_files

        others = external_files(path)
    return [posixpath.join(posixpath.dirname(name), each) for each in others]


def _download(repository: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with _quiet_retries():
            return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        is_gated = _status(error) in (401, 403)
        cause = "access was refused. Accept the model's terms and run: hf auth login" if is_gated else cause_of(error)
        raise OSError(f"cannot download {name} of {repository} from the Hugging Face Hub: {cause}") from error


def _from_cache(
    source: str, repository: str, revision: str | None, file: str | None, error: Exception
) -> tuple[Checkpoint, Path]:
    from huggingface_hub import try_to_load_from_cache

    for name in [file] if file else (*USUAL, CONFIG, USUAL_ONNX):
        if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
            folder = _snapshot(Path(cached), name)
            file = name if name == USUAL_ONNX else file
            if file or checkpoint_files(os.listdir(folder), source):
                checkpoint = read_file(Path(cached), source) if file else read_folder(folder, source)
                checkpoint.revision = folder.name
                checkpoint.notes.append("The Hugging Face Hub was out of reach, so this is the copy in its cache.")
                return checkpoint, Path(cached) if file else folder
    raise ConnectionError(
        f"{source} is not a file or folder here, and the Hugging Face Hub cannot be reached: {cause_of(error)}"
    ) from error


def _not_found(source: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{source} is not a file or folder here, and was not found on the Hugging Face Hub. "
        "If it is private, run: hf auth login"
    )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _quiet_retries() -> Iterator[None]:
    """The hub package logs every retry, which would bury the one line that names the cause."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logger.setLevel(level)

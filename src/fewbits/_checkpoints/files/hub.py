"""Models on the Hugging Face Hub. Only the files that are needed are downloaded, by the hub's own client."""

import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.by_content import KINDS
from fewbits._checkpoints.files.folder import (
    USUAL,
    USUAL_ONNX,
    checkpoint_files,
    is_index,
    read_file,
    read_folder,
    shards_of,
)
from fewbits._checkpoints.files.model_folder import check_no_adapter_files
from fewbits._checkpoints.model_card import files_named_by, parse_card
from fewbits._checkpoints.model_files import has_tokenizer, needed_files
from fewbits._checkpoints.side_files import choose_side_files
from fewbits._file_names import CONFIG, MODEL_CARD, QUANTIZER_CONFIGS, is_weights
from fewbits._files import NO_ROOM, read_json_object
from fewbits._words import cause_of

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?", re.ASCII)
#: One file of a repository that has several models.
_HUB_FILE = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.-]*\.(?:gguf|onnx|pt|pth|bin))(?:@(\S+))?", re.ASCII
)
_FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".json", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".txt")
_TIMEOUT_SECONDS = 10
#: HTTP statuses: try again later, and not for you.
_BUSY, _REFUSED = (429, 500, 502, 503, 504), (401, 403, 404)


class _Request(NamedTuple):
    """`source` is as the user wrote it: `repository[/file][@revision]`."""

    source: str
    repository: str
    revision: str | None
    file: str | None
    whole_model: bool
    check_outline: Callable[[Checkpoint], object] | None


class _Listing(NamedTuple):
    commit: str | None
    names: set[str]


def is_hub_id(source: str) -> bool:
    if _HUB_FILE.fullmatch(source):
        return not os.path.isdir(source.partition("/")[0])
    return _HUB_ID.fullmatch(source) is not None and not source.lower().endswith(_FILE_SUFFIXES)


def read_hub(
    source: str, whole_model: bool, check_outline: Callable[[Checkpoint], object] | None
) -> tuple[Checkpoint, Path]:
    """Return the checkpoint, and where it now is on this machine. The arguments are those of `open_source`."""
    from huggingface_hub import errors

    repository, _, revision = source.partition("@")
    file = None
    if named := _HUB_FILE.fullmatch(source):
        repository, file, revision = named.groups("")
    request = _Request(source, repository, revision or None, file, whole_model, check_outline)
    cached = _cached_weights(request)
    with _quiet_retries():
        try:
            listing = _listing(request, retries=0 if cached else 3)
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{repository} has no revision {revision} on the Hugging Face Hub") from None
        except Exception as error:  # The HTTP client's own classes differ between releases of the hub package.
            if cached is None:
                raise _listing_error(request, error) from error
            return _read_cached(request, cached, error)
        return _read_listed(request, listing)


def _listing(request: _Request, retries: int) -> _Listing:
    """The request of the hub package's `model_info`, through that package's session, retries and errors.

    `model_info` itself does not retry, and importing it would add a tenth to the time of analyzing a small model.
    """
    from huggingface_hub import constants

    utils: Any = import_module("huggingface_hub.utils")
    utils.validate_repo_id(request.repository)
    revision = f"/revision/{quote(request.revision, safe='')}" if request.revision else ""
    response = utils.http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{request.repository}{revision}",
        headers=utils.build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        max_retries=retries,
        retry_on_exceptions=(),
        retry_on_status_codes=_BUSY,
    )
    utils.hf_raise_for_status(response)
    model = response.json()
    return _Listing(model["sha"], {file["rfilename"] for file in model.get("siblings") or ()})


def _read_listed(request: _Request, listing: _Listing) -> tuple[Checkpoint, Path]:
    source, repository, _, file, whole_model, check_outline = request
    names = listing.names
    if whole_model and not file:
        check_no_adapter_files(names, source)
    if not file and USUAL_ONNX in names and not checkpoint_files(names, source):
        file = USUAL_ONNX
    wanted = [name for name in names if name == file] if file else checkpoint_files(names, source)
    if not wanted:
        raise FileNotFoundError(f"{repository} has no {file or f'{KINDS} file at the top of its repository'}")
    has_config = CONFIG in names and not file
    folder = _download_first(request, listing, CONFIG if has_config else wanted[0])
    fetch = partial(_download, repository, folder.name)
    if check_outline and has_config and not wanted[0].endswith(".gguf"):
        check_outline(Checkpoint(source, [], read_json_object(folder / CONFIG), revision=folder.name))
    # Before the weights, so that a cache which has these has all the rest.
    for name in _side_files(names, fetch) if whole_model and not file else ():
        fetch(name)
    first = fetch(wanted[0])
    for name in [*wanted[1:], *_named_by(first, wanted[0])]:
        fetch(name)
    checkpoint = read_file(first, source) if file else read_folder(folder, source, names)
    settings = [name for name in QUANTIZER_CONFIGS if name in names and not file]
    if settings and any(name.endswith((".qweight", ".weight_scale")) for name in checkpoint):
        for name in settings:
            fetch(name)
        checkpoint = read_folder(folder, source, names)
    checkpoint.revision = folder.name
    return checkpoint, first if file else folder


def _download_first(request: _Request, listing: _Listing, name: str) -> Path:
    """Returns the snapshot's folder.

    Only a download by branch or tag records which commit that means, which is how the cache is searched offline.
    """
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(request.repository, name, revision=request.revision)
    is_current = isinstance(cached, str) and _snapshot(Path(cached), name).name == listing.commit
    return _snapshot(_download(request.repository, listing.commit if is_current else request.revision, name), name)


def _side_files(names: set[str], fetch: Callable[[str], Path]) -> list[str]:
    chosen = choose_side_files(names, fetch)
    if MODEL_CARD in names:
        chosen += [MODEL_CARD, *files_named_by(parse_card(fetch(MODEL_CARD)), names)]
    return chosen


def _snapshot(path: Path, name: str) -> Path:
    """The folder, named after its commit, that a repository's file was put in."""
    return path.parents[name.count("/")]


def _named_by(path: Path, name: str) -> list[str]:
    """The other files that hold this one's tensors."""
    others: list[str] = [*shards_of(path)] if is_index(name) else []
    if name.endswith(".gguf"):
        from fewbits._checkpoints.files.gguf.header import split_names

        others = [each for each in split_names(path.name) if each != path.name]
    elif name.endswith(".onnx"):
        from fewbits._checkpoints.files.onnx_file import external_files

        others = external_files(path)
    return [posixpath.join(posixpath.dirname(name), each) for each in others]


def _download(repository: str, revision: str | None, name: str, retries: int = 2) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        # The client retries a file's metadata on any busy status, but the transfer itself not on a server's error.
        if retries and isinstance(error, errors.HfHubHTTPError) and error.response.status_code >= 500:
            return _download(repository, revision, name, retries - 1)
        cause = _how_to_get_access(repository) if _status(error) in (401, 403) else cause_of(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            cause = f"{error.strerror} in its cache, {constants.HF_HUB_CACHE}. Make room, or set HF_HUB_CACHE."
        raise OSError(f"cannot download {name} of {repository} from the Hugging Face Hub: {cause}") from error


def _cached_weights(request: _Request) -> Path | None:
    """The first file of the model's weights in the hub's cache."""
    from huggingface_hub import errors, try_to_load_from_cache

    for name in [request.file] if request.file else (*USUAL, CONFIG, USUAL_ONNX):
        try:
            cached = try_to_load_from_cache(request.repository, name, revision=request.revision)
        except errors.HFValidationError:
            return None
        if isinstance(cached, str) and name != CONFIG:
            return Path(cached)
        if isinstance(cached, str):  # The weights may lie beside it under another name.
            folder = Path(cached).parent
            if weights := sorted(filter(is_weights, os.listdir(folder))):
                return folder / weights[0]
    return None


def _read_cached(request: _Request, cached: Path, error: Exception) -> tuple[Checkpoint, Path]:
    file = request.file or (USUAL_ONNX if cached.match(USUAL_ONNX) else None)
    folder = _snapshot(cached, file or cached.name)
    checkpoint = read_file(cached, request.source) if file else read_folder(folder, request.source)
    checkpoint.revision = folder.name
    cause = "refused access (to log in again, run: hf auth login)" if _status(error) in _REFUSED else "was out of reach"
    checkpoint.notes.append(f"The Hugging Face Hub {cause}, so this is the copy in its cache.")
    if request.whole_model and not file:
        if request.check_outline and _lacks_its_tokenizer(checkpoint):
            raise ValueError(
                f"the Hugging Face Hub {cause}, and the cached copy of {request.source} has no tokenizer. "
                "Run this again once the hub answers."
            )
        checkpoint.notes.append("A licence or other side file that was never downloaded is missing from that copy.")
    return checkpoint, cached if file else folder


def _lacks_its_tokenizer(checkpoint: Checkpoint) -> bool:
    """A model of images or sound alone has none, but it has a processor."""
    if not checkpoint.config or checkpoint.gguf is not None or has_tokenizer(checkpoint):
        return False
    reads_text = "vocab_size" in checkpoint.config or "text_config" in checkpoint.config
    return reads_text or not any("processor" in name for name in needed_files(checkpoint))


def _listing_error(request: _Request, error: Exception) -> OSError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError) or _status(error) == 403:
        return PermissionError(f"cannot read {request.source}: {_how_to_get_access(request.repository)}")
    start = f"{request.source} is not a file or folder here, and"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or _status(error) == 404:
        return FileNotFoundError(f"{start} was not found on the Hugging Face Hub. If it is private, run: hf auth login")
    if _status(error) == 401:
        return PermissionError(f"{start} the Hugging Face Hub refused your token. If it expired, run: hf auth login")
    return ConnectionError(f"{start} the Hugging Face Hub cannot be reached: {cause_of(error)}")


def _how_to_get_access(repository: str) -> str:
    from huggingface_hub import constants

    page = f"{constants.ENDPOINT}/{repository}"
    return f"access was refused. If the model is gated, accept its terms at {page}, then run: hf auth login"


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, which the hub's client may have wrapped in one of its own."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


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

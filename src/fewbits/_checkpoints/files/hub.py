"""Models on the Hugging Face Hub: which of a repository's files are needed, and in what order."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.by_content import KINDS
from fewbits._checkpoints.files.folder import USUAL_ONNX, checkpoint_files, is_index, read_file, read_folder, shards_of
from fewbits._checkpoints.files.model_folder import check_no_adapter_files
from fewbits._checkpoints.model_card import files_named_by, parse_card
from fewbits._checkpoints.model_files import has_tokenizer, needed_files
from fewbits._checkpoints.side_files import choose_side_files, is_licence
from fewbits._file_names import CONFIG, MODEL_CARD, QUANTIZER_CONFIGS, is_weights
from fewbits._files import read_json_object
from fewbits._words import first_few

if TYPE_CHECKING:
    from fewbits._checkpoints.files.hub_snapshot import Snapshot

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?", re.ASCII)
#: One file of a repository that has several models.
_HUB_FILE = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.-]*\.(?:gguf|onnx|pt|pth|bin))(?:@(\S+))?", re.ASCII
)
_FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".json", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".txt")

CheckOutline = Callable[[Checkpoint], object]
CheckDownload = Callable[[Checkpoint, int], object]


class _HubId(NamedTuple):
    #: As the user wrote it: `repository[/file][@revision]`.
    source: str
    repository: str
    file: str | None
    revision: str | None


def is_hub_id(source: str) -> bool:
    if _HUB_FILE.fullmatch(source):
        return not os.path.isdir(source.partition("/")[0])
    return _HUB_ID.fullmatch(source) is not None and not source.lower().endswith(_FILE_SUFFIXES)


def read_hub(
    source: str, whole_model: bool, check_outline: CheckOutline | None, check_download: CheckDownload | None
) -> tuple[Checkpoint, Path]:
    """Return the checkpoint, and where it now is on this machine. The arguments are those of `open_source`."""
    # Importing huggingface_hub takes a tenth of a second, which a local source should not pay.
    from fewbits._checkpoints.files.hub_errors import quiet_retries
    from fewbits._checkpoints.files.hub_snapshot import cached_snapshot, remember_revision

    hub_id = _parse(source)
    with quiet_retries():
        cached = cached_snapshot(hub_id.repository, hub_id.revision)
        snapshot = _latest_or_cached(hub_id, cached)
        file = _single_file(snapshot, hub_id, whole_model)
        if file is None:
            checkpoint = _read_model(snapshot, source, whole_model, check_outline, check_download)
            path = snapshot.folder()
        else:
            if check_download and file.endswith(".gguf"):
                _check_before_download(snapshot, source, [file], check_download)
            path = _fetch_weights(snapshot, file)
            checkpoint = read_file(path, source)
        # This comes last, so that an update which is cut off leaves the older copy in use offline.
        if cached is None or cached.commit != snapshot.commit:
            remember_revision(hub_id.repository, hub_id.revision)

    checkpoint.revision = snapshot.commit
    if snapshot.outage:
        checkpoint.notes.append(f"The Hugging Face Hub {snapshot.outage}, so this is the copy in its cache.")
    if snapshot.outage and whole_model and file is None:
        if check_outline:
            _check_cached_side_files(snapshot, checkpoint)
        checkpoint.notes.append("A licence or other side file that was never downloaded is missing from that copy.")
    return checkpoint, path


def _parse(source: str) -> _HubId:
    if match := _HUB_FILE.fullmatch(source):
        repository, file, revision = match.groups()
        return _HubId(source, repository, file, revision)
    repository, _, revision = source.partition("@")
    return _HubId(source, repository, None, revision or None)


def _latest_or_cached(hub_id: _HubId, cached: Snapshot | None) -> Snapshot:
    from huggingface_hub.errors import RevisionNotFoundError

    from fewbits._checkpoints.files.hub_errors import listing_error, outage_in_words
    from fewbits._checkpoints.files.hub_snapshot import latest_snapshot

    source, repository, file, revision = hub_id
    if cached is not None and not _has_cached_weights(cached, file):
        cached = None
    try:
        return latest_snapshot(repository, revision, waits_if_busy=cached is None)
    except RevisionNotFoundError:
        raise FileNotFoundError(f"{repository} has no revision {revision} on the Hugging Face Hub") from None
    except Exception as error:  # The HTTP client, and so its errors, differ between releases of huggingface_hub.
        if cached is None:
            raise listing_error(error, source, repository) from error
        return replace(cached, outage=outage_in_words(error))


def _has_cached_weights(snapshot: Snapshot, file: str | None) -> bool:
    weights = [file] if file else filter(is_weights, snapshot.names)
    return any(snapshot.is_cached(name) for name in weights)


def _single_file(snapshot: Snapshot, hub_id: _HubId, whole_model: bool) -> str | None:
    """Return the one file to read, or None if the repository is read as a model's folder."""
    if hub_id.file:
        if hub_id.file not in snapshot.names:
            raise FileNotFoundError(f"{hub_id.repository} has no {hub_id.file}")
        return hub_id.file
    if whole_model:
        check_no_adapter_files(snapshot.names, hub_id.source)
    if checkpoint_files(snapshot.names, hub_id.source):
        return None
    if USUAL_ONNX in snapshot.names:
        return USUAL_ONNX
    raise FileNotFoundError(f"{hub_id.repository} has no {KINDS} file at the top of its repository")


def _read_model(
    snapshot: Snapshot,
    source: str,
    whole_model: bool,
    check_outline: CheckOutline | None,
    check_download: CheckDownload | None,
) -> Checkpoint:
    """The config comes first and the weights last, so that a refusal costs no long download."""
    weights = checkpoint_files(snapshot.names, source)
    if CONFIG in snapshot.names:
        snapshot.fetch_small_files([CONFIG])
        if check_outline and not weights[0].endswith(".gguf"):
            config = read_json_object(snapshot.fetch(CONFIG))
            check_outline(Checkpoint(source, [], config, revision=snapshot.commit))
    if whole_model and not snapshot.outage:
        snapshot.fetch_small_files(_side_files(snapshot))
    if check_download:
        _check_before_download(snapshot, source, weights, check_download)
    for name in weights:
        _fetch_weights(snapshot, name)
    checkpoint = read_folder(snapshot.folder(), source, snapshot.names)

    settings = [name for name in QUANTIZER_CONFIGS if name in snapshot.names]
    is_quantized = any(name.endswith((".qweight", ".weight_scale")) for name in checkpoint)
    if settings and is_quantized:
        snapshot.fetch_small_files(settings)
        return read_folder(snapshot.folder(), source, snapshot.names)
    return checkpoint


def _check_before_download(snapshot: Snapshot, source: str, weights: list[str], check: CheckDownload) -> None:
    if is_index(weights[0]):
        weights = _named_by(snapshot.fetch(weights[0]), weights[0])
    if snapshot.outage or all(map(snapshot.is_cached, weights)):
        return
    outline = Checkpoint(source, [], revision=snapshot.commit)
    if weights[0].endswith(".gguf"):
        outline.gguf = {}
    elif CONFIG in snapshot.names:
        outline.config = read_json_object(snapshot.fetch(CONFIG))
        outline.folder = snapshot.folder()
    check(outline, snapshot.bytes_in(weights))


def _side_files(snapshot: Snapshot) -> list[str]:
    chosen = choose_side_files(snapshot.names, snapshot.fetch)
    if MODEL_CARD in snapshot.names:
        card = parse_card(snapshot.fetch(MODEL_CARD))
        chosen += files_named_by(card, snapshot.names)
    return chosen


def _fetch_weights(snapshot: Snapshot, name: str) -> Path:
    """Fetch a file, and the shards or external data that it names."""
    path = snapshot.fetch(name)
    for other in _named_by(path, name):
        snapshot.fetch(other)
    return path


def _named_by(path: Path, name: str) -> list[str]:
    """Return the other files that hold this one's tensors."""
    others: list[str] = [*shards_of(path)] if is_index(name) else []
    if name.endswith(".gguf"):
        from fewbits._checkpoints.files.gguf.header import split_names

        others = [each for each in split_names(path.name) if each != path.name]
    elif name.endswith(".onnx"):
        from fewbits._checkpoints.files.onnx_file import external_files

        others = external_files(path)
    return [posixpath.join(posixpath.dirname(name), each) for each in others]


def _check_cached_side_files(snapshot: Snapshot, checkpoint: Checkpoint) -> None:
    """Refuse a copy that is not enough to run the model. `analyze` alone leaves such a copy."""
    if _lacks_its_tokenizer(checkpoint):
        raise snapshot.lacks("tokenizer")
    side_files = choose_side_files(snapshot.names, snapshot.fetch)
    missing = [name for name in side_files if not is_licence(name) and not snapshot.is_cached(name)]
    if missing:
        raise snapshot.lacks(first_few(missing))


def _lacks_its_tokenizer(checkpoint: Checkpoint) -> bool:
    """A model of images or sound alone has none, but it has a processor."""
    if not checkpoint.config or checkpoint.gguf is not None or has_tokenizer(checkpoint):
        return False
    reads_text = "vocab_size" in checkpoint.config or "text_config" in checkpoint.config
    return reads_text or not any("processor" in name for name in needed_files(checkpoint))

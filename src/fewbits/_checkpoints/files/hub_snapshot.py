"""One commit of a hub repository. huggingface_hub lists it, downloads it and keeps it in its cache."""

import glob
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    model_info,
    resolve_revision,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from fewbits._checkpoints.files.hub_errors import download_error
from fewbits._checkpoints.side_files import file_names
from fewbits._words import first_few

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 10
_RETRIES = 3
#: The HTTP statuses that mean "try again later".
_BUSY = (429, 500, 502, 503, 504)


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    #: The commit's files, whether or not they have been downloaded.
    names: frozenset[str]
    #: Why only the cache can be used, if that is so. It completes the sentence "The Hugging Face Hub ...".
    outage: str | None = None

    def is_cached(self, name: str) -> bool:
        return isinstance(try_to_load_from_cache(self.repository, name, revision=self.commit), str)

    def bytes_in(self, names: Collection[str]) -> int:
        """Add up the sizes of these files, or return 0 if the cache has no list of the commit's files."""
        try:
            files = get_cached_repo_tree(self.repository, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return 0
        return sum(file.size for file in files if file.path in names)

    def folder(self) -> Path:
        """Return where the files lie. At least one must have been fetched."""
        return _cached_folder(self.repository, self.commit)

    def fetch(self, name: str) -> Path:
        """Return a file's path, after downloading it if it is not in the cache."""
        if self.outage and not self.is_cached(name):
            raise self.lacks(name)
        try:
            return Path(_retried(partial(hf_hub_download, self.repository, name, revision=self.commit)))
        except Exception as error:  # The HTTP client, and so its errors, differ between releases of huggingface_hub.
            raise download_error(error, name, self.repository) from error

    def fetch_small_files(self, names: Iterable[str]) -> None:
        """Download them side by side, which also puts the list of the commit's files in the cache.

        This is not for weights, because Ctrl-C waits for the files that `snapshot_download` has begun.
        """
        missing = [name for name in names if not self.is_cached(name)]
        if missing and not self.outage:
            patterns = [glob.escape(name) for name in missing]
            try:
                _retried(partial(snapshot_download, self.repository, revision=self.commit, allow_patterns=patterns))
            except Exception as error:
                raise download_error(error, first_few(missing), self.repository) from error
        # If the hub fails to list the commit, `snapshot_download` returns whatever is in the cache.
        for name in missing:
            self.fetch(name)

    def lacks(self, what: str) -> OSError:
        """Return the error for something that an outage keeps out of the cache."""
        return FileNotFoundError(
            f"the Hugging Face Hub {self.outage}, and the cached copy of {self.repository} has no {what}. "
            "Run this again once the hub answers."
        )


def latest_snapshot(repository: str, revision: str | None, *, waits_if_busy: bool) -> Snapshot:
    """Ask the hub, in one request. `resolve_revision` would wait for ever on a hub that does not answer."""
    ask = partial(model_info, repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    model = _retried(ask) if waits_if_busy else ask()
    if model.sha is None:
        raise ConnectionError("its answer names no commit")
    names = frozenset(file.rfilename for file in model.siblings or ())
    return Snapshot(repository, model.sha, names)


def cached_snapshot(repository: str, revision: str | None) -> Snapshot | None:
    """Return what the revision meant when it was last downloaded, without asking the hub."""
    try:
        folder = _cached_folder(repository, revision)
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    commit = folder.name
    try:
        names = {file.path for file in get_cached_repo_tree(repository, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:  # The files were downloaded one by one, as transformers does it.
        names = file_names(folder)
    return Snapshot(repository, commit, frozenset(names))


def remember_revision(repository: str, revision: str | None) -> None:
    """Have the cache note which commit a branch or tag means, so that it is found offline."""
    # The model is here, so this is no reason to stop. The next run tries again.
    with suppress(errors.HfHubHTTPError, errors.RevisionResolutionError):
        resolve_revision(repository, revision=revision)


def _cached_folder(repository: str, revision: str | None) -> Path:
    return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))


def _retried(request: Callable[[], Result]) -> Result:
    """huggingface_hub asks a busy hub again for a file's metadata, but not for a model's, nor for the file itself."""
    for attempt in range(_RETRIES):
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _BUSY:
                raise
            limit = parse_ratelimit_headers(error.response.headers)
            if limit is not None and limit.remaining == 0:
                time.sleep(limit.reset_in_seconds)
            time.sleep(2**attempt)
    return request()

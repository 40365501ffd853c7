"""huggingface_hub's errors, each as one line that names the cause and the way out."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors

from fewbits._files import NO_ROOM
from fewbits._words import cause_of


def listing_error(error: Exception, source: str, repository: str) -> OSError:
    """Say why the hub did not list a repository. `source` may as well be a mistyped path."""
    status = _status(error)
    if isinstance(error, errors.GatedRepoError) or status == 403:
        return PermissionError(f"cannot read {source}: {_how_to_get_access(repository)}")
    start = f"{source} is not a file or folder here, and"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return FileNotFoundError(f"{start} was not found on the Hugging Face Hub. If it is private, run: hf auth login")
    if status == 401:
        return PermissionError(f"{start} the Hugging Face Hub refused your token. If it expired, run: hf auth login")
    return ConnectionError(f"{start} the Hugging Face Hub cannot be reached: {cause_of(error)}")


def download_error(error: Exception, what: str, repository: str) -> OSError:
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        cause = f"{error.strerror} in its cache, {constants.HF_HUB_CACHE}. Make room, or set HF_HUB_CACHE."
    elif _status(error) in (401, 403):
        cause = _how_to_get_access(repository)
    else:
        cause = cause_of(error)
    return OSError(f"cannot download {what} of {repository} from the Hugging Face Hub: {cause}")


def outage_in_words(error: Exception) -> str:
    """Complete the sentence "The Hugging Face Hub ..."."""
    if _status(error) in (401, 403, 404):
        return "refused access (to log in again, run: hf auth login)"
    return "was out of reach"


@contextmanager
def quiet_retries() -> Iterator[None]:
    """huggingface_hub logs every retry, which would bury the one line that names the cause."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:  # Any other level is the user's choice.
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _how_to_get_access(repository: str) -> str:
    page = f"{constants.ENDPOINT}/{repository}"
    return f"access was refused. If the model is gated, accept its terms at {page}, then run: hf auth login"


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error. That of a failed download is often in its cause."""
    while error is not None:
        if isinstance(error, errors.HfHubHTTPError):
            return error.response.status_code
        error = error.__cause__
    return None

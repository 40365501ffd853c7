"""Take the paths of this machine, and access tokens, out of what is to be published."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from fewbits._words import printable

_ROOTED = re.compile(r"(/[^/\s][^/\n]*/|~[\w.-]*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|file:/).*")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?(?!checkpoint-\d+$)\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r".*[/\\]models--([\w.-]+)[/\\]snapshots[/\\]\w+[/\\]?")
_PATH_IN_TEXT = re.compile(r"""(?<![\w.<~})-])(/[\w.-]+/|[A-Za-z]:\\Users\\)[^\s"'`<>()\[\],:]+""")
_HOMES = ("/home/", "/Users/", "/root/")
#: What instructions mention, and is the same on any machine: the system's folders, and a container's caches.
_GENERIC_PATH = re.compile(
    r"/(bin|dev|etc|lib|proc|sbin|sys|usr|var/run|opt/(conda|homebrew|intel|ml|nvidia|rocm))/.*"
    r"|(/root|/(home|Users)/(user|username|ubuntu))/\.[\w-]+"
    r"(/(huggingface|hub|datasets|token|modelscope|vllm|torch|pip|llama\.cpp|models|bin|share))*[/.]*"
    r"|/[\w.-]*/?"
)
#: Some releases of transformers saved the user's `use_auth_token` with the tokenizer, and a card's example may hold it.
_ACCESS_TOKEN = re.compile(r"(?<![a-z])hf_[A-Za-z0-9]{30,}")
#: Settings that name a model, by a hub id or by a path, which may be relative.
_MODEL_KEY = re.compile(r"(.*_)?(name_or_path|base_model)")
#: Where the model, or one of its files, was read from. Loaders set these anew.
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")
_FILE_KEY = re.compile(r"\w+_file")
#: Settings that are the model's own text, in which "/m/09x0r" is a label and "./" a token.
_TEXT_KEY = re.compile(r"(.*_)?(tokens?|tokens_decoder|templates?|prompts?|stop_strings|id2label|label2id|labels)")
#: The most bytes in a name that an export states.
LONGEST_NAME = 100


def is_local_path(text: str, *, names_a_model: bool = False) -> bool:
    """Tell whether the text is a path. If it `names_a_model` or a file, so is anything with a folder but a hub id."""
    if _ROOTED.fullmatch(text):
        return True
    if not names_a_model or "://" in text or not re.search(r"[/\\]", text):
        return False
    return not _HUB_ID.fullmatch(text)


def hub_id_in(path: str) -> str | None:
    """Return the repository's id if the path is a snapshot in the hub's cache."""
    match = _IN_HUB_CACHE.fullmatch(path)
    return match[1].replace("--", "/") if match else None


def public_name(path: str) -> str:
    return hub_id_in(path) or PureWindowsPath(path).name


def settings_without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Clean config.json or the like. A record of where it was read from goes, and any other path loses its folders."""
    public = {}
    for key, value in settings.items():
        if isinstance(value, str) and _is_private_record(key, value):
            continue
        public[key] = value if _TEXT_KEY.fullmatch(key) else _without_paths(value, key)
        if "auto_map" in settings and isinstance(value, dict):
            # A model's own code may load a part, or its tokenizer, by this hub id.
            origin = value.get("_name_or_path")
            if isinstance(origin, str) and _HUB_ID.fullmatch(origin):
                public[key] = {**public[key], "_name_or_path": origin}
    return public


def text_without_paths(text: str, known: Iterable[str] = ()) -> str:
    """The `known` paths lose their folders, and so does any other that seems to be a user's own.

    A relative path stays: the same words may be part of an address or of a hub id.
    """
    for path in sorted(known, key=len, reverse=True):
        if _ROOTED.fullmatch(path) and not path.startswith(".") and not _GENERIC_PATH.fullmatch(path):
            replacement = public_name(path).replace("\\", "\\\\")
            text = re.sub(rf"(?<![\w.-]){re.escape(path)}(?![\w-])", replacement, text)

    def made_public(match: re.Match[str]) -> str:
        return public_name(match[0]) if _is_users_own(match[0]) else match[0]

    return _PATH_IN_TEXT.sub(made_public, text)


def without_access_tokens(text: str) -> str:
    return _ACCESS_TOKEN.sub("hf_REDACTED", text)


def _is_users_own(path: str) -> bool:
    """Tell whether a path is in a home, or starts with two folders of this machine. "/v1/completions" is neither."""
    if _GENERIC_PATH.fullmatch(path):
        return False
    if path.startswith(_HOMES) or not path.startswith("/"):
        return True
    return os.path.exists("/".join(path.split("/")[:3]))


def _is_private_record(key: str, value: str) -> bool:
    # Nothing tells a folder such as "clients/acme" from a hub id.
    if key in _ORIGIN_KEYS or _ACCESS_TOKEN.fullmatch(value):
        return True
    if not _FILE_KEY.fullmatch(key):
        return False
    return is_local_path(value, names_a_model=True) and not hub_id_in(value)


def _without_paths(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return settings_without_paths(value)
    if isinstance(value, list):
        return [_without_paths(each, key) for each in value]
    if not isinstance(value, str):
        return value
    value = without_access_tokens(value)
    if is_local_path(value, names_a_model=_MODEL_KEY.fullmatch(key) is not None):
        # In auto_map, a class may follow the folder that its code came from.
        return public_name(value).rpartition("--")[2]
    return text_without_paths(value)


def name_of(path: str | os.PathLike[str]) -> str:
    """Return a file's name as valid UTF-8, without its folders, which are no business of whoever gets the export."""
    name = os.fsencode(Path(os.path.abspath(path)).name).decode(errors="replace")
    return cut_to(printable(name), LONGEST_NAME)


def cut_to(text: str, most_bytes: int) -> str:
    content = text.encode()
    if len(content) <= most_bytes:
        return text
    start = content[: most_bytes - len("...")].decode(errors="ignore")
    return f"{start}..."

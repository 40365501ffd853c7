"""Keeping the folders and access tokens of whoever made a model out of an export's keys."""

import re
from collections.abc import Mapping
from typing import Any

from fewbits._checkpoints.local_paths import is_local_path, public_name, text_without_paths, without_access_tokens
from fewbits._targets.gguf.header import key_writer, packed_keys

#: llama.cpp's converter takes a card's `base_model` or `datasets` for a hub id, even where that is a path. It makes a
#: title and an address of it.
_TITLE_KEY = re.compile(r"general\.(base_model|dataset)\.\d+\.name")
#: Only a model's name is taken for a relative path. A DOI or a data set's subset has slashes too.
_NAME_KEY = re.compile(r"general\.(base)?name|.*[._](name_or_path|base_model|checkpoint)")
_HUB = "https://huggingface.co/"
#: llama.cpp tokenizes differently if `general.name` holds one of these.
_TOKENIZER_HINT = re.compile(r"phi-?3|modern-bert", re.IGNORECASE)


def without_local_paths(keys: Mapping[str, bytes], metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Cut each path to its last part. `metadata` has the keys' values."""
    # What the model runs by must not change: a token or a template may look like a path.
    settings = ("tokenizer.", "clip.", f"{metadata['general.architecture']}.")
    writer = key_writer()
    emptied = set()
    for key in keys:
        value = metadata.get(key)
        if key.startswith(settings):
            continue
        if isinstance(value, str) and (cleaned := _cleaned(key, value, metadata)) != value:
            writer.add_string(key, cleaned)
            if not cleaned:
                emptied.add(key)
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            items = [_cleaned(key, item, metadata) for item in value]
            if items != value:
                writer.add_array(key, items)
    replaced = packed_keys(writer)
    return {key: replaced.get(key, content) for key, content in keys.items() if key not in emptied}


def _cleaned(key: str, text: str, metadata: Mapping[str, Any]) -> str:
    text = without_access_tokens(text)
    if key == "general.license":
        return text
    if key.endswith("repo_url") and _is_made_of_a_path(text):
        return ""
    is_path = is_local_path(text, names_a_model=_may_be_a_relative_path(key, text, metadata))
    cleaned = public_name(text) if is_path else text_without_paths(text)
    hint = _TOKENIZER_HINT.search(text)
    if key == "general.name" and hint and not _TOKENIZER_HINT.search(cleaned):
        return f"{cleaned} ({hint[0]})"
    return cleaned


def _is_made_of_a_path(address: str) -> bool:
    name = address.removeprefix(_HUB)
    return name != address and (name.startswith("/") or is_local_path(name))


def _may_be_a_relative_path(key: str, text: str, metadata: Mapping[str, Any]) -> bool:
    title = _TITLE_KEY.fullmatch(key)
    if title is None:
        # A sentence may have slashes too.
        return _NAME_KEY.fullmatch(key) is not None and " " not in text
    address = metadata.get(key.removesuffix("name") + "repo_url")
    is_public_data = title[1] == "dataset" and isinstance(address, str) and not _is_made_of_a_path(address)
    return not is_public_data

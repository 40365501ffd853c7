"""A model's README.md: reading the original's, and writing an export's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.provenance import FIGURES, ROOM, Figures, name_of
from fewbits._file_names import MODEL_CARD
from fewbits._version import __version__
from fewbits._words import size_in_words

_LARGEST, _LARGEST_FRONT_MATTER = 10_000_000, 1_000_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
#: Metadata that is true of the original only.
_NOT_INHERITED = ("base_model", "base_model_relation", "model-index", "new_version", "quantized_by")


class Card(NamedTuple):
    metadata: dict[str, Any]
    text: str
    #: What could not be read.
    notes: list[str]


def read_card(source: Checkpoint) -> Card:
    path = Path(source.folder or "", MODEL_CARD)
    # Weights without a configuration may lie anywhere, beside some other README.
    if not (source.folder and source.config and path.is_file()):
        return Card({}, "", [])
    if path.stat().st_size > _LARGEST:
        return Card({}, "", [f"{MODEL_CARD} is over {size_in_words(_LARGEST)}, so the export has nothing of it."])
    try:
        content = path.read_bytes()
        text = re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content)))
    except ValueError:
        return Card({}, "", [f"{MODEL_CARD} is not UTF-8, so the export has neither its text nor its licence."])
    if not (front := _FRONT_MATTER.match(text[:_LARGEST_FRONT_MATTER])):
        return Card({}, text, [])
    import yaml

    try:
        metadata = yaml.safe_load(front[1] or "") or {}
    except (ValueError, RecursionError, yaml.YAMLError):
        metadata = None
    if not isinstance(metadata, dict):
        return Card({}, text, [f"The front matter of {MODEL_CARD} is not UTF-8 YAML, so the export names no licence."])
    return Card(metadata, text[front.end() :], [])


def card_for(source: Checkpoint, original: Card, recipe: str, figures: Figures) -> bytes:
    """The hub's metadata, our part, and the original's text. Its length depends on neither recipe nor figures."""
    import yaml

    metadata = {key: value for key, value in original.metadata.items() if key not in _NOT_INHERITED}
    metadata |= {"base_model": hub_id} if (hub_id := hub_id_of(source)) else {}
    tags = metadata.get("tags") or []
    tags = [tag for tag in (tags if isinstance(tags, list) else [tags]) if tag not in ("compressed-tensors", "fewbits")]
    metadata |= {"base_model_relation": "quantized", "tags": [*tags, "compressed-tensors", "fewbits"]}
    front = f"---\n{yaml.safe_dump(metadata, allow_unicode=True, sort_keys=False)}---\n"
    title = f"\n# {_as_code(hub_id or name_of(source.label))}, quantized\n\n"
    ours = _our_part(recipe, figures).encode()
    below = f"\n## The original model's card\n\n{original.text.lstrip(chr(10))}" if original.text.strip() else ""
    blank = b" " * (2 * ROOM - len(ours)) + b"\n"
    return (front + title).encode(errors="replace") + ours + blank + below.encode(errors="replace")


def hub_id_of(source: Checkpoint) -> str | None:
    return source.label.partition("@")[0] if source.revision else None


def _our_part(recipe: str, figures: Mapping[str, float | str]) -> str:
    lines = [f"Made by fewbits {__version__}, with:", "", "```", recipe, "```", "", "| measured | |", "| --- | --- |"]
    for key, value in figures.items():
        heading, spec = FIGURES[key]
        lines.append(f"| {heading} | {_as_code(value) if isinstance(value, str) else format(value, spec)} |")
    return "\n".join([*lines, ""])


def _as_code(text: str) -> str:
    return "`{}`".format(re.sub(r"[`|]", "_", text))

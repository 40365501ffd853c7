"""Read a model's README.md, without what an export may not publish."""

import json
import os
import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.links import is_private, is_stray_link
from fewbits._checkpoints.local_paths import text_without_paths, without_access_tokens
from fewbits._file_names import MODEL_CARD
from fewbits._words import size_in_words

if TYPE_CHECKING:
    from fewbits._checkpoints.front_matter import FrontMatter

_LARGEST = 10_000_000
_LARGEST_FRONT_MATTER = 1_000_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
#: The target of a Markdown link or reference, or an HTML source.
_LINK = re.compile(r"""(?:\]\(|\]:|\bsrc(?:set)?=)[ \t]*(?:["<']([^"'>\n]+)|([^\s)>]+))""")
_PICTURE = re.compile(r".*\.(png|jpe?g|gif|svg|webp|avif)", re.IGNORECASE)
_DOCUMENT = re.compile(r"[^.]*|.*\.(txt|md|rst|pdf)", re.IGNORECASE)


class Card(NamedTuple):
    """A model card as it may be published."""

    front_matter: "FrontMatter | None" = None
    text: str = ""
    #: What is left out, and why.
    notes: list[str] = []  # noqa: RUF012

    @property
    def metadata(self) -> dict[str, Any]:
        return self.front_matter.values if self.front_matter else {}


def read_card(source: Checkpoint) -> Card:
    """Read the model's card, and take local paths out of it. A model that has none gets an empty one."""
    # Weights without a configuration may lie anywhere, beside some other README.
    if source.folder is None or not source.config:
        return Card()
    path = source.folder / MODEL_CARD
    if not path.is_file():
        return Card()
    if is_stray_link(source, MODEL_CARD):
        return Card(notes=[f"{MODEL_CARD} is a link to no file of the model, so the export has nothing of it."])
    card = parse_card(path)
    if is_private(source, MODEL_CARD):
        return card._replace(text="", notes=[f"{MODEL_CARD} was given as text, so the export has only its metadata."])
    if source.revision:  # The hub has published it already.
        return card
    paths = {os.path.abspath(source.folder), os.path.realpath(source.folder)}
    if card.front_matter is not None:
        paths.update(card.front_matter.paths)
    return card._replace(text=text_without_paths(card.text, paths))


def parse_card(path: Path) -> Card:
    """Split a README into its front matter and its text, with any access token redacted."""
    from fewbits._checkpoints.front_matter import FrontMatter

    if path.stat().st_size > _LARGEST:
        return Card(notes=[f"{MODEL_CARD} is over {size_in_words(_LARGEST)}, so the export has nothing of it."])
    content = path.read_bytes()
    encoding = json.detect_encoding(content)
    notes = []
    try:
        text = content.decode(encoding)
    except ValueError:
        text = content.decode(encoding, errors="replace")
        notes.append(f"{MODEL_CARD} is not UTF-8, so some of its characters are replaced in the export.")
    text = re.sub(r"\r\n?", "\n", text)
    redacted = without_access_tokens(text)
    if redacted != text:
        notes.append(f"{MODEL_CARD} holds what looks like a hub access token. The export has hf_REDACTED instead.")
        text = redacted

    front = _FRONT_MATTER.match(text[:_LARGEST_FRONT_MATTER])
    if front is None:
        return Card(None, text, notes)
    try:
        return Card(FrontMatter(front[1] or ""), text[front.end() :], notes)
    except ValueError:
        notes.append(f"The front matter of {MODEL_CARD} is not valid YAML, so the export's metadata names no licence.")
        return Card(None, text, notes)


def files_named_by(card: Card, names: Collection[str]) -> list[str]:
    """Choose from `names` the pictures that the card shows, and the licence that its metadata links to."""
    targets = [quoted or bare for quoted, bare in _LINK.findall(card.text)]
    targets.append(str(card.metadata.get("thumbnail")))
    files = [_file_at(target) for target in targets]
    named = {file for file in files if _PICTURE.fullmatch(file)}
    licence = card.metadata.get("license_link")
    if isinstance(licence, str) and _DOCUMENT.fullmatch(_file_at(licence)):
        named.add(_file_at(licence))
    return sorted(name for name in named if name in names)


def hub_id_of(source: Checkpoint) -> str | None:
    """Return the repository that the model came from, or None for a local one."""
    return source.label.partition("@")[0] if source.revision else None


def _file_at(link: str) -> str:
    """Return the path that a link leads to, without its query or fragment."""
    return posixpath.normpath(unquote(re.sub(r"[?#].*", "", link)))

"""A model's README.md: reading the original's, and writing an export's."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.links import is_private, is_stray_link
from fewbits._checkpoints.local_paths import name_of, text_without_paths, without_access_tokens
from fewbits._checkpoints.provenance import CAVEAT, FIGURES, ROOM, Figures
from fewbits._file_names import MODEL_CARD
from fewbits._version import __version__
from fewbits._words import size_in_words

if TYPE_CHECKING:
    from fewbits._checkpoints.front_matter import FrontMatter

_LARGEST, _LARGEST_FRONT_MATTER = 10_000_000, 1_000_000
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
#: Metadata that is true of the original only.
_NOT_INHERITED = ("base_model", "base_model_relation", "model-index", "new_version", "quantized_by")
_TAGS = ("compressed-tensors", "fewbits")
#: The target of a Markdown link or reference, or an HTML source.
_LINK = re.compile(r"""(?:\]\(|\]:|\bsrc(?:set)?=)[ \t]*(?:["<']([^"'>\n]+)|([^\s)>]+))""")
_PICTURE = re.compile(r".*\.(png|jpe?g|gif|svg|webp|avif)", re.IGNORECASE)
_DOCUMENT = re.compile(r"[^.]*|.*\.(txt|md|rst|pdf)", re.IGNORECASE)


class Card(NamedTuple):
    """As it may be published."""

    front_matter: "FrontMatter | None" = None
    text: str = ""
    #: What is left out, and why.
    notes: list[str] = []  # noqa: RUF012

    @property
    def metadata(self) -> dict[str, Any]:
        return self.front_matter.values if self.front_matter else {}


def read_card(source: Checkpoint) -> Card:
    path = Path(source.folder or "", MODEL_CARD)
    # Weights without a configuration may lie anywhere, beside some other README.
    if not (source.folder and source.config and path.is_file()):
        return Card()
    if is_stray_link(source, MODEL_CARD):
        return Card(notes=[f"{MODEL_CARD} is a link to no file of the model, so the export has nothing of it."])
    card = parse_card(path)
    if is_private(source, MODEL_CARD):
        return card._replace(text="", notes=[f"{MODEL_CARD} was given as text, so the export has only its metadata."])
    if source.revision:  # The hub has published it already.
        return card
    paths = {os.path.abspath(source.folder), os.path.realpath(source.folder)}
    paths.update(card.front_matter.paths if card.front_matter else ())
    return card._replace(text=text_without_paths(card.text, paths))


def parse_card(path: Path) -> Card:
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
    if (public := without_access_tokens(text)) != text:
        notes.append(f"{MODEL_CARD} holds what looks like a hub access token. The export has hf_REDACTED instead.")
        text = public
    if not (front := _FRONT_MATTER.match(text[:_LARGEST_FRONT_MATTER])):
        return Card(None, text, notes)
    try:
        return Card(FrontMatter(front[1] or ""), text[front.end() :], notes)
    except ValueError:
        notes.append(f"The front matter of {MODEL_CARD} is not valid YAML, so the export's metadata names no licence.")
        return Card(None, text, notes)


def files_named_by(card: Card, names: Collection[str]) -> list[str]:
    """Of these files, the pictures that the card shows, and the licence that its metadata links to."""
    targets = [quoted or bare for quoted, bare in _LINK.findall(card.text)]
    targets.append(str(card.metadata.get("thumbnail")))
    named = set(filter(_PICTURE.fullmatch, map(_file_at, targets)))
    licence = card.metadata.get("license_link")
    if isinstance(licence, str) and _DOCUMENT.fullmatch(_file_at(licence)):
        named.add(_file_at(licence))
    return sorted(name for name in named if name in names)


def card_for(source: Checkpoint, original: Card, recipe: str, figures: Figures) -> bytes:
    """The hub's metadata, our part, and the original's text. Its length depends on neither recipe nor figures."""
    from fewbits._checkpoints.front_matter import FrontMatter

    hub_id = hub_id_of(source)
    added = {"base_model": hub_id} if hub_id else {}
    added["base_model_relation"] = "quantized"
    front = f"---\n{(original.front_matter or FrontMatter()).edited(_NOT_INHERITED, added, _TAGS)}---\n"
    title = f"\n# {_as_code(hub_id or name_of(source.label))}, quantized\n\n"
    ours = _our_part(recipe, figures).encode()
    below = f"\n## The original model's card\n\n{original.text.lstrip(chr(10))}" if original.text.strip() else ""
    blank = b" " * (2 * ROOM - len(ours)) + b"\n"
    return (front + title).encode(errors="replace") + ours + blank + below.encode(errors="replace")


def hub_id_of(source: Checkpoint) -> str | None:
    return source.label.partition("@")[0] if source.revision else None


def _file_at(link: str) -> str:
    return posixpath.normpath(unquote(re.sub(r"[?#].*", "", link)))


def _our_part(recipe: str, figures: Mapping[str, float | str]) -> str:
    lines = [f"Made by fewbits {__version__}, with:", "", "```", recipe, "```", "", "| measured | |", "| --- | --- |"]
    for key, value in figures.items():
        if key != CAVEAT:
            heading, spec = FIGURES[key]
            lines.append(f"| {heading} | {_as_code(value) if isinstance(value, str) else format(value, spec)} |")
    if CAVEAT in figures:
        lines += ["", str(figures[CAVEAT])]
    return "\n".join([*lines, ""])


def _as_code(text: str) -> str:
    return "`{}`".format(re.sub(r"[`|]", "_", text))

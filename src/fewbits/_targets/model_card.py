"""An export's README.md."""

from collections.abc import Mapping
from typing import NamedTuple

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.local_paths import name_of
from fewbits._checkpoints.model_card import Card, hub_id_of
from fewbits._targets.provenance import CAVEAT, FIGURES, NOT_INHERITED, ROOM, Figures, as_code
from fewbits._version import __version__


class ForRuntime(NamedTuple):
    """What a card says for the users of one runtime."""

    tag: str
    #: Entries of the hub's metadata, in place of the original's.
    metadata: Mapping[str, str] = {}
    #: Markdown on how to run the model.
    usage: str = ""


def card_for(source: Checkpoint, original: Card, runtime: ForRuntime, recipe: str, figures: Figures) -> bytes:
    """The hub's metadata, our part, and the original's text. Its length depends on neither recipe nor figures."""
    from fewbits._checkpoints.front_matter import FrontMatter

    hub_id = hub_id_of(source)
    added = {"base_model": hub_id} if hub_id else {}
    added["base_model_relation"] = "quantized"
    added |= runtime.metadata
    dropped = (*NOT_INHERITED, *runtime.metadata)
    if source.is_mlx:
        dropped += ("library_name",)
    metadata = (original.front_matter or FrontMatter()).edited(dropped, added, (runtime.tag, "fewbits"))
    front = f"---\n{metadata}---\n"
    title = f"\n# {as_code(hub_id or name_of(source.label))}, quantized\n\n"
    ours = _our_part(recipe, figures).encode()
    below = f"\n## The original model's card\n\n{original.text.lstrip(chr(10))}" if original.text.strip() else ""
    blank = b" " * (2 * ROOM - len(ours)) + b"\n"
    return (front + title + runtime.usage).encode(errors="replace") + ours + blank + below.encode(errors="replace")


def _our_part(recipe: str, figures: Mapping[str, float | str]) -> str:
    lines = [f"Made by fewbits {__version__}, with:", "", "```", recipe, "```", "", "| measured | |", "| --- | --- |"]
    for key, value in figures.items():
        if key != CAVEAT:
            heading, spec = FIGURES[key]
            lines.append(f"| {heading} | {as_code(value) if isinstance(value, str) else format(value, spec)} |")
    if CAVEAT in figures:
        lines += ["", str(figures[CAVEAT])]
    return "\n".join([*lines, ""])

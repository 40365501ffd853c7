"""The README.md of a folder of GGUFs, with its chart and the files that go with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.front_matter import FrontMatter
from fewbits._checkpoints.local_paths import hub_id_in
from fewbits._checkpoints.model_card import Card, files_named_by, hub_id_of, read_card
from fewbits._checkpoints.model_files import side_files
from fewbits._checkpoints.side_files import is_licence
from fewbits._file_names import MODEL_CARD
from fewbits._files import writing_to
from fewbits._targets.copying import copy_file
from fewbits._targets.gguf.hub_names import base_name, command_from_hub
from fewbits._targets.gguf.ladder_chart import Point, chart_of
from fewbits._targets.memory import ContextMemory
from fewbits._targets.provenance import CAVEAT, NOT_INHERITED, Figures, as_code
from fewbits._version import __version__
from fewbits._words import size_in_words

_CHART = "quality-by-size.svg"
_TAGS = ("gguf", "fewbits")
#: The keys of a GGUF that llama.cpp's converter took from a card, and their names there.
_CARD_KEYS = {
    "general.license": "license",
    "general.license.name": "license_name",
    "general.license.link": "license_link",
    "general.languages": "language",
    "general.tags": "tags",
}
#: By figure, a column's heading and format.
_COLUMNS = {
    "bits_per_value": ("bits a value", ".2f"),
    "kl": ("KL", ".4g"),
    "kl_standard_error": ("its standard error", ".2g"),
    "same_top_token": ("same top token", ".1%"),
    "perplexity": ("perplexity", ".4g"),
    "cosine": ("mean cosine", ".6f"),
    "worst_cosine": ("lowest cosine", ".6f"),
}


class Row(NamedTuple):
    tag: str
    #: Of a split GGUF, the first file. `nbytes` counts them all.
    file: str
    nbytes: int
    #: What llama.cpp needs beside it, if its size counted that.
    memory: ContextMemory | None
    #: What serves it, up to the option that names the file. None if llama.cpp cannot serve it alone.
    command: str | None
    figures: Figures


class Contents(NamedTuple):
    rows: Sequence[Row]
    recipe: str
    projector: str | None
    imatrix: str | None


def write_card(source: Checkpoint, contents: Contents, folder: Path) -> list[str]:
    """Copy the licences too, and the pictures of the original's card. Return notes."""
    card = read_card(source)
    available = side_files(source)
    licences = list(filter(is_licence, available))
    for name in {*licences, *files_named_by(card, available)}:
        assert source.folder is not None
        copy_file(source.folder / name, folder / name)

    rows = sorted(contents.rows, key=lambda row: row.nbytes)
    chart = _chart(rows)
    sections = [_front_matter(source, card), f"# {as_code(base_name(source))} in GGUF", _table(rows), _on_scores(rows)]
    if chart:
        sections.append(f"![Each file's size, and its measured distance from the original]({_CHART})")
    sections += _on_use(rows, contents)
    if card.text.strip():
        sections += ["## The original model's card", card.text.strip("\n")]
    with writing_to(folder):
        (folder / MODEL_CARD).write_bytes("\n\n".join(sections).encode(errors="replace") + b"\n")
        if chart:
            (folder / _CHART).write_bytes(chart.encode())

    if licences:
        return card.notes
    return [*card.notes, "No licence file came with the source. Add one, if its licence asks for that."]


def _front_matter(source: Checkpoint, card: Card) -> str:
    added = {}
    if hub_id := hub_id_of(source) or hub_id_in(str(source.folder)):
        # The id of a GGUF goes on with the file's name.
        added["base_model"] = "/".join(hub_id.split("/")[:2])
    added["base_model_relation"] = "quantized"
    inherited = card.front_matter or _from_keys(source.gguf or {})
    return f"---\n{inherited.edited((*NOT_INHERITED, 'library_name'), added, _TAGS)}---"


def _from_keys(metadata: Mapping[str, Any]) -> FrontMatter:
    fields = {}
    for key, field in _CARD_KEYS.items():
        value = metadata.get(key)
        if value and all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
            fields[field] = value
    return FrontMatter(yaml.safe_dump(fields))


def _table(rows: Sequence[Row]) -> str:
    keys = [key for key in _COLUMNS if any(key in row.figures for row in rows)]
    lines = [["file", "size", *(_COLUMNS[key][0] for key in keys)], ["---", *["---:"] * (1 + len(keys))]]
    for row in rows:
        cells = [format(row.figures[key], _COLUMNS[key][1]) if key in row.figures else "" for key in keys]
        lines.append([f"[{row.file}]({row.file})", size_in_words(row.nbytes), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _on_scores(rows: Sequence[Row]) -> str:
    scored = [row.figures for row in rows if "scored_on" in row.figures]
    if not scored:
        return "The KL from the original model was not measured, so nothing here says how good a file is."
    first = scored[0]
    engines = " or ".join(dict.fromkeys(str(figures["scored_in"]) for figures in scored))
    sentences = [f"Measured in {engines}, on {first['scored_tokens']:,} tokens of {as_code(str(first['scored_on']))}."]
    if "kl" in first:
        sentences.append("KL is the divergence from the original model, in nats per token: lower is better.")
        sentences.append(f"The original's perplexity is {first['original_perplexity']:.4g}.")
    else:
        sentences.append("The cosine is that with the original model's embeddings.")
    if CAVEAT in first:
        sentences.append(str(first[CAVEAT]))
    return " ".join(sentences)


def _chart(rows: Sequence[Row]) -> str | None:
    """An exact file has no place on a logarithmic axis."""
    title = "KL from the original, in nats per token (lower is better)"
    points = [Point(row.tag, row.nbytes, float(row.figures["kl"])) for row in rows if "kl" in row.figures]
    if not points:
        title = "One minus the mean cosine with the original's embeddings (lower is better)"
        embedders = [row for row in rows if "cosine" in row.figures]
        points = [Point(row.tag, row.nbytes, 1 - float(row.figures["cosine"])) for row in embedders]
    points = [point for point in points if point.distance > 0]
    return chart_of(points, title) if points else None


def _on_use(rows: Sequence[Row], contents: Contents) -> list[str]:
    sections = []
    if memory := next((row.memory for row in rows if row.memory), None):
        sections.append(
            f"A size in a name is a limit on memory. It holds the file, and the {size_in_words(memory.nbytes)} of "
            f"cache and buffers that llama.cpp needs for {memory.tokens:,} tokens, but no projector."
        )
    example = rows[len(rows) // 2]
    if example.command:
        skips_projector = contents.projector is not None and example.memory is not None
        from_hub = command_from_hub(example.command, example.tag, skips_projector=skips_projector)
        sections += ["To serve one, give llama.cpp this repository and the end of the file's name:", _block(from_hub)]
    if contents.projector:
        sections.append(
            f"{as_code(contents.projector)} is the projector for every file. `-hf` loads it, unless told not to."
        )
    if contents.imatrix:
        sections.append(f"{as_code(contents.imatrix)} is for `llama-quantize --imatrix`, to make other sizes.")
    if any("adapters" in row.figures for row in rows):
        sections.append("Channel scales were folded into the weights, so the original's adapters (LoRA) will not fit.")
    return [*sections, f"Made by fewbits {__version__}, with:", _block(contents.recipe)]


def _block(command: str) -> str:
    return f"```\n{command}\n```"

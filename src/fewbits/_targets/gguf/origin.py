"""Where a GGUF comes from: the model's name, licence and base model, and what fewbits did to it."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import yaml

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.local_paths import hub_id_in, name_of
from fewbits._checkpoints.model_card import Card, hub_id_of, read_card
from fewbits._targets.gguf.header import key_writer, packed_keys
from fewbits._targets.provenance import ROOM, Figures
from fewbits._version import __version__

#: The fields of a card that gguf reads as lists. It reads any other as one text.
_LISTS = (
    *("base_model", "base_models", "base_model_sources", "datasets", "dataset", "dataset_sources"),
    *("tags", "language", "languages"),
)


def describe_origin(
    writer: gguf.GGUFWriter,
    source: Checkpoint,
    safe_name: Callable[[str], str],
    shapes: Mapping[str, tuple[int, ...]],
    experts: int,
) -> list[str]:
    """Add the `general` keys that llama.cpp's converter derives from the model's name and card. Return notes."""
    card = read_card(source)
    fields = origin_fields(source, card)
    name = model_name(source)
    total = sum(math.prod(shape) for shape in shapes.values())
    metadata = gguf.Metadata(name=safe_name(name))
    gguf.Metadata.apply_metadata_heuristic(metadata, fields, model_path=Path(name), total_params=total)
    if metadata.size_label is None:
        in_experts = sum(math.prod(shape) for shape in shapes.values() if len(shape) == 3)
        metadata.size_label = gguf.size_label(total, total - in_experts, in_experts // max(experts, 1), experts)
    writer.add_type(gguf.GGUFType.MODEL)
    metadata.set_gguf_meta_model(writer)
    return card.notes


def model_name(source: Checkpoint) -> str:
    # The backslash of an escaped byte would make the name look like a path.
    return name_of(_hub_id(source) or source.folder or source.label).replace("\\", "_")


def origin_fields(source: Checkpoint, card: Card) -> dict[str, Any]:
    """Return the card's front matter as gguf reads it. A hub model is the first of its export's base models."""
    fields = _fields_as_typed(card)
    if hub_id := _hub_id(source):
        fields["base_model"] = list(dict.fromkeys([hub_id, *fields.get("base_model", [])]))
    return fields


def _hub_id(source: Checkpoint) -> str | None:
    return hub_id_of(source) or hub_id_in(str(source.folder))


def _fields_as_typed(card: Card) -> dict[str, Any]:
    """Read the front matter as text: to YAML, the language `no` is false, and the version 1.10 is 1.1."""
    if card.front_matter is None:
        return {}
    typed = yaml.load(card.front_matter.edited((), {}, ()), yaml.BaseLoader)
    fields: dict[str, Any] = {}
    for key, value in typed.items():
        texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each]
        if texts and card.metadata.get(key) is not None:
            fields[key] = texts if key in _LISTS else ",".join(texts)
    return fields


def provenance_keys(recipe: str, figures: Figures) -> dict[str, bytes]:
    """Together they always take `ROOM` bytes."""
    writer = key_writer()
    for key, value in {"version": __version__, "recipe": recipe, **figures, "padding": " "}.items():
        add = {str: writer.add_string, int: writer.add_uint32, float: writer.add_float64}[type(value)]
        add(f"fewbits.{key}", value)
    writer.kv_data[0]["fewbits.padding"].value += " " * (ROOM - sum(map(len, packed_keys(writer).values())))
    return packed_keys(writer)

"""Where a GGUF comes from: the model's name, licence and base model, and what fewbits did to it."""

from collections.abc import Callable
from pathlib import Path

import gguf

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.gguf.header import key_writer, packed_keys
from fewbits._checkpoints.model_card import hub_id_of, read_card
from fewbits._checkpoints.provenance import ROOM, Figures
from fewbits._version import __version__

_FIELDS = ("license", "license_name", "license_link")


def describe_origin(writer: gguf.GGUFWriter, source: Checkpoint, safe_name: Callable[[str], str]) -> list[str]:
    """As `general` keys, from its README. Returns notes. A model from the hub is itself the first base model."""
    card, hub_id = read_card(source), hub_id_of(source)

    def listed(key: str) -> list[str]:
        values = card.metadata.get(key)
        return [each for each in (values if isinstance(values, list) else [values]) if isinstance(each, str) and each]

    known = {key: ",".join(listed(key)) for key in _FIELDS if listed(key)}
    known |= {"base_model": [hub_id] * bool(hub_id) + listed("base_model")}  # type: ignore[dict-item]
    metadata = gguf.Metadata(name=safe_name(Path(hub_id or source.label).absolute().name))
    gguf.Metadata.apply_metadata_heuristic(metadata, known).set_gguf_meta_model(writer)
    return card.notes


def provenance_keys(recipe: str, figures: Figures) -> dict[str, bytes]:
    """Together they always take `ROOM` bytes."""
    writer = key_writer()
    for key, value in {"version": __version__, "recipe": recipe, **figures, "padding": " "}.items():
        add = {str: writer.add_string, int: writer.add_uint32, float: writer.add_float64}[type(value)]
        add(f"fewbits.{key}", value)
    writer.kv_data[0]["fewbits.padding"].value += " " * (ROOM - sum(map(len, packed_keys(writer).values())))
    return packed_keys(writer)

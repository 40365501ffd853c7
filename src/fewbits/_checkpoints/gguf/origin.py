"""A model's name, licence and base model, from its README's front matter, as GGUF's `general` keys."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import yaml

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._file_names import MODEL_CARD

_FIELDS = ("license", "license_name", "license_link")


def describe_origin(writer: gguf.GGUFWriter, source: Checkpoint, safe_name: Callable[[str], str]) -> list[str]:
    """Returns notes. A model from the hub is itself the first of its GGUF's base models."""
    label, notes = source.label.partition("@")[0] if source.revision else source.label, []
    card: Any = {}
    try:
        text = (Path(source.folder or "") / MODEL_CARD).read_text(encoding="utf-8-sig")
        card = yaml.safe_load(text.split("\n---")[0]) if text.startswith("---") else {}
    except FileNotFoundError:
        pass
    except (ValueError, yaml.YAMLError):
        notes.append("The front matter of README.md is not UTF-8 YAML, so the GGUF names no licence or base model.")
    card = card if isinstance(card, dict) else {}

    def listed(key: str) -> list[str]:
        values = card.get(key)
        return [each for each in (values if isinstance(values, list) else [values]) if isinstance(each, str) and each]

    known = {key: ",".join(listed(key)) for key in _FIELDS if listed(key)}
    known |= {"base_model": [label] * bool(source.revision) + listed("base_model")}  # type: ignore[dict-item]
    metadata = gguf.Metadata(name=safe_name(Path(label).absolute().name))
    gguf.Metadata.apply_metadata_heuristic(metadata, known).set_gguf_meta_model(writer)
    return notes

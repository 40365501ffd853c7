"""What llama.cpp's process needs to know to open a GGUF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints import Checkpoint


class GgufFile(NamedTuple):
    #: Absolute. Of a split GGUF, the first file.
    path: Path
    label: str
    #: Whether the model's output is embeddings, and not logits.
    embeds: bool


def gguf_file_of(checkpoint: Checkpoint) -> GgufFile:
    assert checkpoint.gguf is not None
    return GgufFile(checkpoint.files[0].absolute(), checkpoint.label, _embeds(checkpoint.gguf))


def _embeds(metadata: Mapping[str, Any]) -> bool:
    architecture = metadata.get("general.architecture")
    return (
        bool(metadata.get(f"{architecture}.pooling_type")) or metadata.get(f"{architecture}.attention.causal") is False
    )

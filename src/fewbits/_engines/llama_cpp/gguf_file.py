"""What llama.cpp's process needs to know to open a GGUF."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fewbits._architectures.gguf_embedders import gives_embeddings

if TYPE_CHECKING:
    from fewbits._checkpoints import Checkpoint


class GgufFile(NamedTuple):
    #: Absolute. Of a split GGUF, the first file.
    path: Path
    label: str
    #: Whether the model's output is embeddings, and not logits.
    embeds: bool


def gguf_file_of(checkpoint: "Checkpoint") -> GgufFile:
    assert checkpoint.gguf is not None
    return GgufFile(checkpoint.files[0].absolute(), checkpoint.label, gives_embeddings(checkpoint.gguf))

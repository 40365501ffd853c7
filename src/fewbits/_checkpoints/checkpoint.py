"""A model's tensors, with its configuration."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fewbits._checkpoints.tensor import Tensor


@dataclass
class Checkpoint:
    label: str
    tensors: list[Tensor]
    #: The model's config.json, if it has one.
    config: dict[str, Any] = field(default_factory=dict)
    #: What the user should know about how the source was read.
    notes: list[str] = field(default_factory=list)
    #: For a hub model, the commit that was read.
    revision: str | None = None
    #: The folder whose model this is, with its configuration and tokenizer.
    folder: Path | None = None
    is_quantized: bool = False
    #: A GGUF file's metadata, without its arrays.
    gguf: dict[str, Any] | None = None
    #: A function and its arguments, with which another process gets the same tensors.
    reopen: tuple[Any, ...] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

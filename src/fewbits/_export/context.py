"""`--context`: what llama.cpp needs beside the file, so that a size can count memory."""

from __future__ import annotations

import numbers
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._architectures.gguf_embedders import gives_embeddings
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION, MAGIC, names_of_split
from fewbits._checkpoints.files.gguf.kinds import is_draft_model, is_encoder_decoder, is_projector, needs_rotation
from fewbits._engines.llama_cpp.allocations import memory_in_llama_cpp
from fewbits._engines.llama_cpp.gguf_file import GgufFile, gguf_file_of
from fewbits._engines.llama_cpp.process import INSTALL, LlamaCppError, in_llama_cpp, is_installed
from fewbits._targets.gguf.memory_from_keys import ARCHITECTURES, memory_from_keys
from fewbits._targets.memory import ContextMemory
from fewbits._targets.model import Outline
from fewbits._targets.target import Target

if TYPE_CHECKING:
    from fewbits._targets.gguf.model import GgufModel

_EMBEDDING = "token_embd.weight"
#: llama.cpp holds a token's position in 32 bits.
_MOST_TOKENS = 2**30
_WAY_OUT = "Leave out --context, and give the file's size"


def checked_context(context: object, kind: type[Target], *, has_size: bool) -> int | None:
    """Read the `context` of `export` or `plan`."""
    if context is None:
        return None
    if isinstance(context, bool) or not isinstance(context, numbers.Integral):
        raise TypeError(f"context is a whole number of tokens, not {type(context).__name__}")
    tokens = int(context)
    if not 0 < tokens <= _MOST_TOKENS:
        raise ValueError(f"--context must be from 1 to the model's own context, in tokens, not {tokens}")
    if not has_size:
        raise ValueError("--context makes --size count memory, so it needs one, as in --size 8GB --context 16384")
    if not kind.counts_context:
        raise ValueError(
            f"--context counts what llama.cpp needs, and the target is {kind.name}: leave it out, or make a GGUF"
        )
    return tokens


def check_context_suits(metadata: Mapping[str, Any], label: str, tokens: int) -> None:
    """Refuse what a GGUF's keys alone show."""
    if reason := _why_uncountable(metadata):
        raise ValueError(f"--context cannot count the memory of {label}: {reason}. {_WAY_OUT}")
    architecture = metadata["general.architecture"]
    longest = metadata.get(f"{architecture}.context_length")
    if isinstance(longest, int) and 0 < longest < tokens:
        raise ValueError(f"--context {tokens} is beyond the context of {label}: give at most {longest}")
    if architecture not in ARCHITECTURES and not is_installed():
        raise ImportError(f"--context needs llama.cpp for the architecture {architecture}. Install it with: {INSTALL}")


def check_context_suits_config(outline: Checkpoint, tokens: int) -> None:
    """The same for a family that fewbits converts, before its weights are downloaded."""
    # The gguf package is slow to import.
    from fewbits._targets.gguf.sources import metadata_from_config

    check_context_suits(metadata_from_config(outline), outline.label, tokens)


def memory_for(model: Outline, tokens: int) -> ContextMemory:
    """Ask llama.cpp. Where it is missing or fails, go by the keys, if their architecture is known."""
    # The gguf package is slow to import.
    from fewbits._targets.gguf.model import GgufModel

    assert isinstance(model, GgufModel)
    label = model.source.label
    metadata = model.conversion.metadata
    check_context_suits(metadata, label, tokens)
    refusal = f"--context cannot count the memory of {label}"

    if _can_ask_llama_cpp(model):
        try:
            with _loadable(model) as file:
                return in_llama_cpp(label, partial(memory_in_llama_cpp, file, tokens))
        except (LlamaCppError, ImportError, OSError) as error:
            if metadata["general.architecture"] not in ARCHITECTURES:
                raise ValueError(f"{refusal}: {str(error).removesuffix('.')}. {_WAY_OUT}") from None

    embedding = model.conversion.shapes.get(_EMBEDDING)
    if not embedding:
        raise ValueError(f"{refusal}: it lacks {_EMBEDDING}. {_WAY_OUT}")
    try:
        return memory_from_keys(metadata, embedding[0], tokens)
    except ValueError as error:
        raise ValueError(f"{refusal}: {error}. {_WAY_OUT}") from None


def _why_uncountable(metadata: Mapping[str, Any]) -> str | None:
    if is_projector(metadata) or is_draft_model(metadata):
        return "it runs only beside another model"
    if gives_embeddings(metadata) or is_encoder_decoder(metadata):
        return "it takes its input whole, so llama.cpp's batch size decides its buffers"
    if needs_rotation(metadata):
        return f"it needs another llama.cpp, which reads {GGUF_ROTATION}"
    return None


def _can_ask_llama_cpp(model: GgufModel) -> bool:
    # Elsewhere the holes of the file that stands for a folder would be written out.
    return is_installed() and (model.source.gguf is not None or os.name == "posix")


@contextmanager
def _loadable(model: GgufModel) -> Iterator[GgufFile]:
    """Yield a GGUF with the model's keys and shapes. That of a folder has a hole in place of its tensors."""
    if model.source.gguf is not None:
        yield gguf_file_of(model.source)
        return
    files = model.files(model.file_tensors(model.matrices), "", {})
    names = names_of_split("model", len(files)) if len(files) > 1 else ["model.gguf"]
    with tempfile.TemporaryDirectory() as folder:
        for name, file in zip(names, files, strict=True):
            with Path(folder, name).open("wb") as stream:
                stream.write(MAGIC + file.header[len(MAGIC) :])
                stream.truncate(file.size)
        yield GgufFile(Path(folder, names[0]), model.source.label, embeds=False)

"""Asking llama.cpp whether it has an architecture, before there are any weights. Call this in its process."""

from pathlib import Path

from fewbits._engines.llama_cpp.process import LlamaCppError, UnknownArchitectureError


def check_architecture_is_known(path: Path, label: str) -> None:
    """The GGUF at `path` needs no tensors."""
    from fewbits._engines.llama_cpp.model import loaded_model

    try:
        with loaded_model(path, label, vocab_only=True):
            return
    except UnknownArchitectureError:
        raise
    except LlamaCppError:  # Keys that come from the tensors may be missing.
        return

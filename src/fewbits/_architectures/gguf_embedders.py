"""Which GGUFs give embeddings, and not the next token's logits."""

from collections.abc import Mapping
from typing import Any

#: llama.cpp builds no head for these, and their files need not have a key that says so.
_HEADLESS = frozenset({"t5encoder", "gemma-embedding", "llama-embed"})


def gives_embeddings(metadata: Mapping[str, Any]) -> bool:
    """A reranker counts, and so does a diffusion model, whose logits predict no next token."""
    architecture = metadata.get("general.architecture")
    pools = bool(metadata.get(f"{architecture}.pooling_type"))
    sees_ahead = metadata.get(f"{architecture}.attention.causal") is False
    return pools or sees_ahead or architecture in _HEADLESS

"""How to run a GGUF, which depends on what kind of model it holds."""

from collections.abc import Mapping
from typing import Any

from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION
from fewbits._checkpoints.files.gguf.kinds import has_tokenizer, is_draft_model, is_projector, needs_rotation
from fewbits._targets.layout import Serving

#: The `pooling_type` of a reranker.
_RANK = 4


def serving_for(metadata: Mapping[str, Any]) -> Serving:
    if is_projector(metadata):
        return Serving(None, "It is a projector: give it to llama.cpp with --mmproj, beside its language model.")
    if is_draft_model(metadata):
        return Serving(None, "It is a draft model: give it to llama.cpp with --model-draft, beside its main model.")
    if not has_tokenizer(metadata):
        return Serving(None, "Like its source it has no tokenizer, so llama.cpp cannot serve it.")
    if needs_rotation(metadata):
        return Serving(None, f"Like its source it needs a llama.cpp that reads {GGUF_ROTATION}; others give noise.")
    pooling = metadata.get(f"{metadata['general.architecture']}.pooling_type")
    if pooling:
        mode = "--rerank" if pooling == _RANK else "--embeddings"
        return Serving(f"llama-server {mode} -m", "It needs no GPU.")
    return Serving("llama-server -m", "It needs no GPU.")


def with_context(serving: Serving, tokens: int) -> Serving:
    """Without `-c`, llama-server takes as long a context as the model and the free memory allow."""
    if serving.command is None:
        return serving
    caution = (
        "llama-server also saves earlier prompts in main memory. If that is short, add --cache-ram 0 "
        "--ctx-checkpoints 0."
    )
    command = f"{serving.command.removesuffix(' -m')} -c {tokens} -m"
    return Serving(command, f"{serving.detail} {caution}", serving.cautions)

"""How to run a GGUF, which depends on what kind of model it holds."""

from collections.abc import Mapping
from typing import Any

from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION
from fewbits._targets.layout import Serving

#: These predict tokens for another model, from that model's hidden states.
_DRAFT_MODELS = ("eagle3", "dflash", "gemma4-assistant")


def serving_for(metadata: Mapping[str, Any]) -> Serving:
    architecture = metadata["general.architecture"]
    if architecture == "clip" or metadata.get("general.type") == "mmproj":
        return Serving(None, "It is a projector: give it to llama.cpp with --mmproj, beside its language model.")
    if architecture in _DRAFT_MODELS:
        return Serving(None, "It is a draft model: give it to llama.cpp with --model-draft, beside its main model.")
    if "tokenizer.ggml.model" not in metadata:
        return Serving(None, "Like its source it has no tokenizer, so llama.cpp cannot serve it.")
    if any(key.startswith(GGUF_ROTATION) for key in metadata):
        return Serving(None, f"Like its source it needs a llama.cpp that reads {GGUF_ROTATION}; others give noise.")
    return Serving("llama-server -m", "It needs no GPU.")

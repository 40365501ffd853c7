"""What kind of model a GGUF holds, by its metadata."""

from collections.abc import Mapping
from typing import Any

from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION

#: These predict tokens for another model, from that model's hidden states.
_DRAFT_MODELS = ("eagle3", "dflash", "gemma4-assistant")


def is_projector(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("general.architecture") == "clip" or metadata.get("general.type") == "mmproj"


def is_draft_model(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("general.architecture") in _DRAFT_MODELS


def is_encoder_decoder(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("general.architecture") == "t5"


def has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def needs_rotation(metadata: Mapping[str, Any]) -> bool:
    return any(key.startswith(GGUF_ROTATION) for key in metadata)

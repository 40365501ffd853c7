"""A GGUF numbers the layers for speculative decoding (multi-token prediction) after the model's own."""

import re
from collections.abc import Iterable

_ONLY_IN_DRAFT = re.compile(r"(blk\.\d+\.)nextn\.")


def gguf_draft_layers(names: Iterable[str]) -> tuple[str, ...]:
    """Find the starts of the names of their tensors."""
    return tuple({match[1] for name in names if (match := _ONLY_IN_DRAFT.match(name))})

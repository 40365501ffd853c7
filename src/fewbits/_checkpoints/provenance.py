"""What an export says of itself: the command that made it, and what was measured."""

import os
from collections.abc import Mapping
from pathlib import Path

from fewbits._words import printable

#: By key, a heading and a format. In a GGUF, a key follows "fewbits.".
FIGURES = {
    "bits_per_value": ("bits a value, over the whole model", ".2f"),
    "quantized_share": ("share of the values that is quantized", ".1%"),
    "runtimes": ("runs in", ""),
    "adapters": ("the original's adapters", ""),
    "scored_on": ("scored on", ""),
    "scored_tokens": ("tokens scored", ","),
    "kl": ("KL from the original, in nats per token", ".4g"),
    "kl_standard_error": ("its standard error", ".2g"),
    "same_top_token": ("same top token as the original", ".1%"),
    "perplexity": ("perplexity", ".4g"),
    "original_perplexity": ("the original's perplexity", ".4g"),
}
#: The key of a sentence on how to read the figures.
CAVEAT = "caveat"
Figures = Mapping[str, float | str]

#: An export's size is promised before anything is measured, so all this gets a fixed number of bytes.
ROOM = 1450
LONGEST_RECIPE, LONGEST_NAME = 550, 100


def name_of(path: str | os.PathLike[str]) -> str:
    """Without its folders, which are no business of whoever gets the export. It is valid UTF-8."""
    name = os.fsencode(Path(os.path.abspath(path)).name).decode(errors="replace")
    return cut_to(printable(name), LONGEST_NAME)


def cut_to(text: str, most_bytes: int) -> str:
    content = text.encode()
    return text if len(content) <= most_bytes else f"{content[: most_bytes - 3].decode(errors='ignore')}..."

"""What an export says of itself: the command that made it, and what was measured."""

import re
from collections.abc import Mapping

#: By key, a heading and a format. In a GGUF, a key follows "fewbits.".
FIGURES = {
    "bits_per_value": ("bits a value, over the whole model", ".2f"),
    "quantized_share": ("share of the values that is quantized", ".1%"),
    "runtimes": ("runs in", ""),
    "adapters": ("the original's adapters", ""),
    "scored_on": ("scored on", ""),
    "scored_in": ("scored in", ""),
    "scored_tokens": ("tokens scored", ","),
    "kl": ("KL from the original, in nats per token", ".4g"),
    "kl_standard_error": ("its standard error", ".2g"),
    "same_top_token": ("same top token as the original", ".1%"),
    "perplexity": ("perplexity", ".4g"),
    "original_perplexity": ("the original's perplexity", ".4g"),
    "cosine": ("mean cosine with the original's embeddings", ".6f"),
    "worst_cosine": ("the lowest cosine", ".6f"),
}
#: The key of a sentence on how to read the figures.
CAVEAT = "caveat"
Figures = Mapping[str, float | str]

#: An export's size is promised before anything is measured, so all this gets a fixed number of bytes.
ROOM = 1450
LONGEST_RECIPE = 550

#: A card's metadata that is true of the original only.
NOT_INHERITED = ("base_model", "base_model_relation", "model-index", "new_version", "quantized_by")


def as_code(text: str) -> str:
    """Quote a name for Markdown, where it may stand in a table."""
    return "`{}`".format(re.sub(r"[`|]", "_", text))

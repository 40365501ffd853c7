"""The short pieces of text on which sensitivity is measured. Each runs once more for every weight."""

import numpy as np

from fewbits._engines.samples import Tokens

PROBE_LENGTH = 128
_FEWEST = 2
#: More text gets more probes, so that they keep their share of the time.
_TOKENS_TO_A_PROBE = 4096


def probe_count(samples: int, length: int) -> int:
    return min(samples, max(_FEWEST, samples * length // _TOKENS_TO_A_PROBE))


def probes_of(tokens: Tokens, embeds: bool) -> Tokens:
    """Return the starts of evenly spaced samples."""
    count = probe_count(*tokens.shape)
    chosen = tokens[(2 * np.arange(count) + 1) * len(tokens) // (2 * count)]
    probes = chosen[:, :PROBE_LENGTH].copy()
    if embeds:
        # Such a model expects a closing token.
        probes[:, -1] = chosen[:, -1]
    return probes

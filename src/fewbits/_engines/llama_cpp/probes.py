"""The short pieces of text on which sensitivity is measured. Each runs once more for every weight."""

from typing import NamedTuple

import numpy as np

from fewbits._engines.samples import Tokens

PROBE_LENGTH = 128
#: A text's first hundred tokens are several times as sensitive to the early layers as later ones are.
_PROMPT_LENGTH = 256
_FEWEST = 2
#: More text gets more probes, so that they keep their share of the time.
_TOKENS_TO_A_PROBE = 4096


class Probes(NamedTuple):
    #: Each row is a prompt, which runs only once, and then the probe.
    tokens: Tokens
    prompt_length: int


def probe_count(samples: int, length: int) -> int:
    return min(samples, max(_FEWEST, samples * length // _TOKENS_TO_A_PROBE))


def probes_of(tokens: Tokens, *, embeds: bool, after_prompt: bool) -> Probes:
    """Take them from evenly spaced samples."""
    count = probe_count(*tokens.shape)
    chosen = tokens[(2 * np.arange(count) + 1) * len(tokens) // (2 * count)]
    prompt_length = min(_PROMPT_LENGTH, max(0, tokens.shape[1] - PROBE_LENGTH)) if after_prompt else 0
    starts = chosen[:, : prompt_length + PROBE_LENGTH].copy()
    if embeds:
        # Such a model expects a closing token.
        starts[:, -1] = chosen[:, -1]
    return Probes(starts, prompt_length)

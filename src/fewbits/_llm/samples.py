"""Cutting text into samples of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fewbits._llm.corpus import PIECE
from fewbits._llm.memory import BATCH_TOKENS
from fewbits._llm.packing import Packer
from fewbits._llm.text import HELD_BACK, Text


class TokenSamples(NamedTuple):
    #: [samples, length]
    tokens: torch.Tensor
    #: A few more that overlap none of those, on which an export is scored.
    held_back: torch.Tensor
    notes: list[str]


def samples_of(text: Text, tokenizer: Any, config: Any, *, spread: bool, fewest: int = 2) -> TokenSamples:
    """With `spread`, samples come evenly from the whole file. Without, from its start, and none is held back."""
    length, notes = min(text.seq_len, getattr(config, "max_position_embeddings", None) or text.seq_len), []
    if length < text.seq_len:
        notes.append(f"Samples have {length} tokens, the most that the model takes.")
    packer, wanted = Packer(text.corpus, tokenizer), text.samples + HELD_BACK * spread
    ids = _spread(packer, text.corpus.size, wanted, length) if spread else packer.tokens(0, wanted * length)[0]
    if len(ids) < fewest * length:
        need = {1: "one sample needs", 2: "two samples need"}.get(fewest, f"{fewest} samples need")
        raise ValueError(
            f"{text.label} is too short: it has {len(ids)} tokens, and {need} {fewest * length}. "
            "Give more text, or a lower --seq-len."
        )
    samples = torch.from_numpy(np.array(ids[: len(ids) // length * length], np.int64)).view(-1, length)
    if samples.max() >= config.vocab_size:
        raise ValueError(
            f"the tokenizer gives the id {int(samples.max())}, but the model has {config.vocab_size} tokens"
        )
    if len(samples) < text.samples:
        notes.append(f"The text gives only {len(samples)} samples of {length} tokens, not {text.samples}.")
    samples = samples[_evenly(min(wanted, len(samples)), len(samples))]
    is_held = torch.zeros(len(samples), dtype=torch.bool)
    is_held[_evenly(max(len(samples) - text.samples, 0), len(samples))] = True
    return TokenSamples(samples[~is_held], samples[is_held], notes)


def in_batches(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tokens, max(1, BATCH_TOKENS // tokens.shape[1]))


def _spread(packer: Packer, size: int, count: int, length: int) -> Sequence[int]:
    """Return `count` samples from evenly spaced positions, end to end. Of a short text, return all its tokens."""
    ids, unread, stride = list[int](), 0.0, size / count
    for number in range(count if size else 0):
        start = number * stride
        # A sample starts with a row, unless that row is long enough to give several.
        if (row := packer.row_at(start)).stop - row.start <= stride:
            start = row.start
        sample, unread = packer.tokens(max(start, unread), length)
        if len(sample) < length:
            # There is no room for gaps. The limit is for a large file that has nothing near its end.
            return packer.tokens(0, 4 * count * (length + PIECE))[0]
        ids += sample
    return ids


def _evenly(count: int, among: int) -> list[int]:
    """The middles of `count` equal parts."""
    return [(2 * number + 1) * among // (2 * count) for number in range(count)]

"""Cutting text into samples of tokens."""

from typing import Any, NamedTuple

import torch

from fewbits._llm.text import HELD_BACK, Text

#: Fewer leave the matrix products short of their speed, and more only take memory.
_BATCH_TOKENS = 2048


class Samples(NamedTuple):
    #: [samples, length]
    tokens: torch.Tensor
    #: The few that follow, on which an export is scored.
    held_back: torch.Tensor
    notes: list[str]


def samples_of(text: Text, tokenizer: Any, config: Any) -> Samples:
    length, notes = min(text.seq_len, getattr(config, "max_position_embeddings", None) or text.seq_len), []
    if length < text.seq_len:
        notes.append(f"Samples have {length} tokens, the most that the model takes.")
    tokens = torch.tensor(tokenizer(text.content, verbose=False).input_ids, dtype=torch.int64)
    if len(tokens) < 2 * length:
        raise ValueError(
            f"{text.label} is too short: it has {len(tokens)} tokens, and two samples need {2 * length}. "
            "Give more text, or a lower --seq-len."
        )
    if tokens.max() >= config.vocab_size:
        raise ValueError(
            f"the tokenizer gives the id {int(tokens.max())}, but the model has {config.vocab_size} tokens"
        )
    samples = tokens[: len(tokens) // length * length].view(-1, length)
    if len(samples) < text.samples:
        notes.append(f"The text gives only {len(samples)} samples of {length} tokens, not {text.samples}.")
    return Samples(samples[: text.samples], samples[text.samples : text.samples + HELD_BACK], notes)


def in_batches(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tokens, max(1, _BATCH_TOKENS // tokens.shape[1]))

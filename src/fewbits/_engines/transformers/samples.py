"""Samples of a text, as tensors that suit a model."""

from typing import Any, NamedTuple

import torch

from fewbits._engines.memory import BATCH_TOKENS
from fewbits._text.overlap import holds_start_of
from fewbits._text.sampling import Sample, Sampler
from fewbits._text.sources import Text
from fewbits._text.tokenizing import Packer


class TokenSamples(NamedTuple):
    #: [samples, length]
    tokens: torch.Tensor
    #: A few more that overlap none of those, on which an export is scored.
    held_back: torch.Tensor
    notes: list[str]
    #: Whether those come from an evaluation text that the calibration text also holds.
    shares_evaluation: bool = False


def samples_of(
    text: Text, tokenizer: Any, config: Any, *, spread: bool, fewest: int = 2, evaluation: Text | None = None
) -> TokenSamples:
    """Tokenize samples of the text: with `spread`, evenly from all of it, and otherwise from its start.

    Only `spread` holds some back. With an `evaluation` text, the samples held back are its first, and
    `spread` passes over them.
    """
    length = sample_length(text.seq_len, config)
    sampler = Sampler(Packer(tokenizer), length)
    notes = [note for source in text.sources for note in source.notes]
    if length < text.seq_len:
        notes.append(f"Samples have {length} tokens, the most that the model takes.")

    scored = None
    held_back: list[Sample] = []
    if evaluation is not None:
        held_back, scored = sampler.from_start(evaluation, fewest=1)
    if spread:
        chosen, spare = sampler.spread(text, fewest, avoid=scored)
        held_back = held_back or spare
    else:
        chosen, _ = sampler.from_start(text, fewest)

    if len(chosen) < text.samples:
        notes.append(f"The text gives only {len(chosen)} samples of {length} tokens, not {text.samples}.")
    is_shared = scored is not None and scored.was_met
    if spread and evaluation is not None and not is_shared:
        is_shared = holds_start_of(text, evaluation._replace(seq_len=length))
    if is_shared:
        notes.append(
            "The calibration text also holds the text that was scored. Calibration passed over that part, "
            "but text so alike still flatters the KL."
        )
    return TokenSamples(_as_tensor(chosen, length, config), _as_tensor(held_back, length, config), notes, is_shared)


def sample_length(seq_len: int, config: Any) -> int:
    return min(seq_len, getattr(config, "max_position_embeddings", None) or seq_len)


def in_batches(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    samples_in_batch = max(1, BATCH_TOKENS // tokens.shape[1])
    return torch.split(tokens, samples_in_batch)


def _as_tensor(samples: list[Sample], length: int, config: Any) -> torch.Tensor:
    largest = max(map(max, samples), default=0)
    if largest >= config.vocab_size:
        raise ValueError(f"the tokenizer gives the id {largest}, but the model has {config.vocab_size} tokens")
    return torch.tensor(samples, dtype=torch.int64).view(-1, length)

"""Samples of a text, as tensors."""

import torch

from fewbits._engines.memory import BATCH_TOKENS
from fewbits._engines.samples import Tokens, TokenSamples


def as_tensors(samples: TokenSamples[Tokens]) -> TokenSamples[torch.Tensor]:
    tokens = torch.tensor(samples.tokens)
    held_back = torch.tensor(samples.held_back)
    return TokenSamples(tokens, held_back, samples.notes, samples.shares_evaluation, samples.own_count)


def in_batches(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    samples_in_batch = max(1, BATCH_TOKENS // tokens.shape[1])
    return torch.split(tokens, samples_in_batch)

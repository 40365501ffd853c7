"""Samples of a text, as arrays that suit a model."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._text.overlap import holds_start_of
from fewbits._text.sampling import Sample, Sampler
from fewbits._text.sources import Text
from fewbits._text.tokenizing import Packer

Tokens = NDArray[np.int64]
ArrayOrTensor = TypeVar("ArrayOrTensor")


class TokenSamples(NamedTuple, Generic[ArrayOrTensor]):
    #: [samples, length]
    tokens: ArrayOrTensor
    #: A few more that overlap none of those, on which an export is scored.
    held_back: ArrayOrTensor
    notes: list[str]
    #: Whether those come from an evaluation text that the calibration text also holds.
    shares_evaluation: bool = False
    #: How many of `tokens` the model wrote itself. They come last.
    own_count: int = 0


class TokenLimits(NamedTuple):
    """What a model takes."""

    vocabulary: int
    #: The most tokens in a row, if the model states that.
    context: int | None = None

    def sample_length(self, seq_len: int) -> int:
        return min(seq_len, self.context or seq_len)


def samples_from_files(
    text: Text | OwnText, packer: Packer, limits: TokenLimits, run: RunOptions
) -> TokenSamples[Tokens]:
    """Return all the samples of a run but those that the model is to write."""
    if isinstance(text, Text):
        return samples_of(text, packer, limits, spread=run.calibrates, evaluation=run.evaluation)
    nothing = np.empty((0, limits.sample_length(text.seq_len)), np.int64)
    if run.evaluation is None:
        return TokenSamples(nothing, nothing, [])
    scored = samples_of(run.evaluation, packer, limits, spread=False, fewest=1)
    return TokenSamples(nothing, scored.tokens, [])


def samples_of(
    text: Text, packer: Packer, limits: TokenLimits, *, spread: bool, fewest: int = 2, evaluation: Text | None = None
) -> TokenSamples[Tokens]:
    """Tokenize samples of the text: with `spread`, evenly from all of it, and otherwise from its start.

    Only `spread` holds some back. With an `evaluation` text, the samples held back are its first, and
    `spread` passes over them.
    """
    length = limits.sample_length(text.seq_len)
    sampler = Sampler(packer, length)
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
    return TokenSamples(_as_array(chosen, length, limits), _as_array(held_back, length, limits), notes, is_shared)


def _as_array(samples: list[Sample], length: int, limits: TokenLimits) -> Tokens:
    largest = max(map(max, samples), default=0)
    if largest >= limits.vocabulary:
        raise ValueError(f"the tokenizer gives the id {largest}, but the model has {limits.vocabulary} tokens")
    return np.array(samples, np.int64).reshape(-1, length)

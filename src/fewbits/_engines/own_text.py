"""Text that the model writes itself, which covers what it knows better than one document does.

The idea is that of "LLM-QAT" (Liu and others, 2023): sample at temperature 1, each sequence from one random token.
An engine only continues a batch of sequences.
"""

import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.samples import Tokens, TokenSamples
from fewbits._progress import Stage, begin
from fewbits._text.sources import HELD_BACK, Text

#: Sequences that a model writes together. More use the weights better, until their keys and values take the time.
WRITING_BATCH = 128
#: Longer sequences drift, and make each step slower. A sample is several in a row, as training packs them.
WRITING_LENGTH = 128
NOT_FINITE = "the model gives NaN or infinity, so it cannot write its own text"
_MOST_HOURS = 2


class TextToWrite(NamedTuple):
    #: The samples to run the model on, and those beside them to score it on.
    samples: int
    held_back: int
    sample_length: int
    #: What each sequence has before its random token, such as BOS.
    opening: Sequence[int]

    @property
    def all_samples(self) -> int:
        return self.samples + self.held_back

    @property
    def sequence_length(self) -> int:
        """A sequence has room for its random token, and for one that the model draws."""
        return max(min(WRITING_LENGTH, self.sample_length), len(self.opening) + 2)

    @property
    def batch_sizes(self) -> list[int]:
        """List the sequences in each batch. None is larger than the first."""
        sequences = self.all_samples * math.ceil(self.sample_length / self.sequence_length)
        batch_count = math.ceil(sequences / WRITING_BATCH)
        return [len(batch) for batch in np.array_split(range(sequences), batch_count)]


class Batch(NamedTuple):
    """Sequences for an engine to continue, up to `length` tokens."""

    starts: Tokens
    length: int
    random: np.random.Generator
    #: To be told how many tokens the sequences have so far, on average.
    on_step: Callable[[int], object]
    #: The share of the text that is still to be written, this batch included.
    share_left: float


def text_to_write(text: Text | OwnText, run: RunOptions, sample_length: int, opening: Sequence[int]) -> TextToWrite:
    if isinstance(text, Text):
        return TextToWrite(run.own_samples or 0, 0, sample_length, opening)
    # With no other text to be scored on, the model writes that too.
    held_back = HELD_BACK if run.calibrates and run.evaluation is None else 0
    return TextToWrite(run.own_samples or text.samples, held_back, sample_length, opening)


def with_own_text(
    samples: TokenSamples[Tokens],
    wanted: TextToWrite,
    vocabulary: int,
    write: Callable[[Batch], Tokens],
    run: RunOptions,
) -> TokenSamples[Tokens]:
    """Add the samples that the model writes. Each starts from one of the first `vocabulary` tokens."""
    begin(Stage.OWN_TEXT)
    sequences = _sequences(wanted, vocabulary, write, run)
    # Each sample starts with a sequence, and so with any BOS.
    written = sequences.reshape(wanted.all_samples, -1)[:, : wanted.sample_length]
    return samples._replace(
        tokens=np.concatenate([samples.tokens, written[: wanted.samples]]),
        held_back=np.concatenate([samples.held_back, written[wanted.samples :]]),
        own_count=wanted.samples,
    )


def check_time_to_write(seconds: float) -> None:
    hours = seconds / 3600
    if hours > _MOST_HOURS:
        refuse_to_write(f"take about {hours:.0f} hours here")


def refuse_to_write(cause: str) -> NoReturn:
    raise ValueError(f"writing the model's own text would {cause}. Give --text a file, and not --effort max.")


def _sequences(wanted: TextToWrite, vocabulary: int, write: Callable[[Batch], Tokens], run: RunOptions) -> Tokens:
    """Each batch is kept in the run's folder for that, where a later run finds it."""
    length = wanted.sequence_length
    batch_count = len(wanted.batch_sizes)

    def report(batch: int, step: int) -> None:
        run.progress(batch * length + step, batch_count * length)

    kept = KeptFiles(run.own_text_folder() / "samples") if run.own_text_folder else None
    batches = []
    for number, size in enumerate(wanted.batch_sizes):
        name = f"{number}.npy"
        if kept and name in kept.names:
            batches.append(np.load(kept.folder / name))
            continue
        random = np.random.default_rng([run.seed, number])
        opening_columns = [np.full(size, token) for token in wanted.opening]
        starts = np.column_stack([*opening_columns, random.integers(vocabulary, size=size)])
        share_left = (batch_count - number) / batch_count
        batches.append(write(Batch(starts, length, random, partial(report, number), share_left)))
        if kept:
            _keep(batches[-1], kept, name)
    return np.concatenate(batches)


def _keep(batch: Tokens, kept: KeptFiles, name: str) -> None:
    content = io.BytesIO()
    np.save(content, batch)
    kept.write(name, [content.getvalue()])
    kept.commit()

"""The KL of language models from a reference. It runs in llama.cpp's process."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp.lineup import Lineup
from fewbits._engines.llama_cpp.log_probabilities import compare, predictions_from
from fewbits._engines.llama_cpp.model import Model, context_for, llama_cpp
from fewbits._engines.llama_cpp.process import Progress
from fewbits._engines.score import Score
from fewbits._engines.scoring import TokenFigures, score_of
from fewbits._files import writing_to
from fewbits._words import size_in_words

#: llama.cpp's own default for the tokens that go through the model at once.
_BATCH = 512
#: The most that one batch's logits take. llama.cpp holds them twice, and our codes of two models take as much again.
_LOGIT_BYTES = 128_000_000


class _Task(NamedTuple):
    """What every model is run on."""

    #: [samples, length]
    tokens: NDArray[Any]
    scored: range
    #: The most positions of one batch that give logits.
    most_outputs: int
    #: [samples, another length], for an encoder-decoder model.
    encoder_tokens: NDArray[Any] | None = None


def score_logits(lineup: Lineup, tokens: NDArray[Any], positions: slice, spill: Path) -> list[Score]:
    with writing_to(spill):
        # It has no name, so no other user can open it, and not even a kill leaves it behind.
        codes = tempfile.TemporaryFile(dir=spill)  # noqa: SIM115
    with writing_to(spill), codes:
        task = lineup.run(lineup.reference, partial(_record, tokens, positions, codes, spill))
        return [lineup.run(actual, partial(_score, task, codes)) for actual in lineup.actuals]


def record_logits(lineup: Lineup, tokens: NDArray[Any], codes: IO[bytes], spill: Path) -> None:
    """Write the reference's predictions at every position."""
    lineup.run(lineup.reference, partial(_record, tokens, slice(None), codes, spill))


def score_on_record(lineup: Lineup, tokens: NDArray[Any], codes: IO[bytes]) -> Score:
    """Score the lineup's one file against what `record_logits` wrote for the model that it was made from."""

    def score(model: Model, progress: Progress) -> Score:
        return _score(_task_for(model, tokens, slice(None)), codes, model, progress)

    return lineup.run(lineup.reference, score)


def _record(
    tokens: NDArray[Any], positions: slice, codes: IO[bytes], spill: Path, model: Model, progress: Progress
) -> _Task:
    task = _task_for(model, tokens, positions)
    codes.seek(0)
    codes.truncate()
    _check_room(spill, 2 * len(task.tokens) * len(task.scored) * model.vocabulary_size)
    for logits, _ in _batches(model, task, progress):
        predictions = predictions_from(logits)
        if not predictions.is_finite.all():
            raise ValueError(f"{model.label} gives logits that are not finite, so nothing can be scored against it")
        codes.write(predictions.codes.data)
        codes.write(predictions.top_tokens.data)
    return task


def _score(task: _Task, codes: IO[bytes], model: Model, progress: Progress) -> Score:
    codes.seek(0)
    found = []
    for logits, labels in _batches(model, task, progress):
        original_codes = np.empty(logits.shape, np.uint16)
        top_tokens = np.empty(len(logits), np.intp)
        for array in (original_codes, top_tokens):
            codes.readinto(array.data)  # type: ignore[attr-defined]
        found.append(compare(original_codes, top_tokens, predictions_from(logits), labels))

    kl, same_top, original_likelihoods, likelihoods = np.concatenate(found, axis=1).reshape(4, len(task.tokens), -1)
    # A sample's last token has no label.
    labelled = min(task.scored.stop, task.tokens.shape[1] - 1) - task.scored.start
    return score_of(TokenFigures(kl, same_top, original_likelihoods[:, :labelled], likelihoods[:, :labelled]))


def _task_for(model: Model, tokens: NDArray[Any], positions: slice) -> _Task:
    most_outputs = int(np.clip(_LOGIT_BYTES // (4 * model.vocabulary_size), 1, _BATCH))
    length = tokens.shape[1]
    if not llama_cpp.llama_model_has_encoder(model.pointer):
        scored = range(length)[positions]
        if not scored:
            raise ValueError(f"a sample of {length} tokens has no position to score. Raise --seq-len.")
        return _Task(tokens, scored, most_outputs)

    # The decoder continues what the encoder read. llama.cpp makes room for logits of the encoder's tokens too.
    middle = length // 2
    encoder_tokens = tokens[:, max(0, middle - most_outputs) : middle]
    start = llama_cpp.llama_model_decoder_start_token(model.pointer)
    if start == llama_cpp.LLAMA_TOKEN_NULL:
        start = llama_cpp.llama_vocab_bos(model.vocabulary)
    decoder_tokens = np.insert(tokens[:, middle:], 0, start, axis=1)
    return _Task(decoder_tokens, range(length - middle), most_outputs, encoder_tokens)


def _batches(model: Model, task: _Task, progress: Progress) -> Iterator[tuple[NDArray[np.float32], NDArray[Any]]]:
    """Yield the logits of the scored positions, a batch at a time, and the token that follows each."""
    samples, length = task.tokens.shape
    batch = min(length, _BATCH if task.encoder_tokens is None else task.most_outputs)
    settings = {"n_batch": batch, "n_ubatch": batch, "n_outputs_max": min(batch, task.most_outputs), "swa_full": False}
    labels = np.roll(task.tokens, -1, axis=1)
    with context_for(model, length, **settings) as context:
        for sample in range(samples):
            context.clear()
            if task.encoder_tokens is not None:
                context.encode(task.encoder_tokens[sample : sample + 1])
            start = 0
            while start < task.scored.stop:
                first_output = max(start, task.scored.start)
                stop = min(start + batch, first_output + task.most_outputs, task.scored.stop)
                outputs = np.arange(start, stop) >= first_output
                context.decode(task.tokens[sample : sample + 1, start:stop], start, outputs)
                if stop > first_output:
                    yield context.logits(stop - first_output), labels[sample, first_output:stop]
                progress(sample * task.scored.stop + stop, samples * task.scored.stop)
                start = stop


def _check_room(spill: Path, needed: int) -> None:
    free = shutil.disk_usage(spill).free
    if needed > free:
        cause = f"scoring needs {size_in_words(needed)} of disk, and {size_in_words(free)} is free. Lower --samples."
        raise OSError(errno.ENOSPC, cause, str(spill))

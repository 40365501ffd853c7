"""Writing a GGUF's own text in llama.cpp: many sequences at once, a token of each at every step."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints import Checkpoint
from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.process import LlamaCppError, in_llama_cpp
from fewbits._engines.llama_cpp.server import report_progress
from fewbits._engines.llama_cpp.trial_run import has_gpu
from fewbits._engines.memory import available_memory
from fewbits._engines.own_text import NOT_FINITE, Batch, TextToWrite, check_time_to_write
from fewbits._engines.samples import Tokens

if TYPE_CHECKING:
    from fewbits._engines.llama_cpp.model import Context, Model

#: llama.cpp gives each sequence room for a multiple of this many tokens.
_CACHE_STEP = 256
#: The sequences' caches and logits may take these bytes, or this share of the model's, if that much is free.
_USUAL_MEMORY = 1e9
_SHARE_OF_MODEL = 0.25


class Pace(NamedTuple):
    """How this machine writes with a model."""

    #: As llama.cpp counts them: -1 is all.
    gpu_layers: int
    #: The sequences that are written together, their bytes beside the weights, and the time for one token of each.
    sequences: int
    memory: float
    step_seconds: float


class GgufWriter:
    """Making one loads the model, and times a step."""

    def __init__(self, file: GgufFile, checkpoint: Checkpoint, wanted: TextToWrite) -> None:
        assert checkpoint.gguf is not None
        self._file = file
        model_bytes = sum(part.stat().st_size for part in checkpoint.files)
        budget = min(max(_USUAL_MEMORY, _SHARE_OF_MODEL * model_bytes), available_memory() / 4)
        self.pace = _pace_that_fits(file, checkpoint.gguf, wanted, budget)
        groups = sum(math.ceil(size / self.pace.sequences) for size in wanted.batch_sizes)
        #: The time to write all the text.
        self.seconds = groups * wanted.sequence_length * self.pace.step_seconds

    def write(self, batch: Batch) -> Tokens:
        check_time_to_write(self.seconds * batch.share_left)
        sequences, given = batch.starts.shape
        # All are drawn here, so they do not depend on how many sequences fit in memory.
        uniform = batch.random.random((batch.length - given, sequences), np.float32).T
        return in_llama_cpp(
            self._file.label,
            partial(_continued, self._file, self.pace, batch.starts, uniform),
            lambda done, total: batch.on_step(batch.length * done // total),
        )


def _pace_that_fits(file: GgufFile, metadata: Mapping[str, Any], wanted: TextToWrite, budget: float) -> Pace:
    """A GPU that is too small makes llama.cpp fail or abort, so ever fewer layers are tried."""
    gpu_layers = -1
    fewer = 0
    if in_llama_cpp(file.label, has_gpu):
        fewer = metadata.get(f"{metadata['general.architecture']}.block_count", 0) // 2
    else:
        gpu_layers = 0
    while True:
        try:
            return in_llama_cpp(file.label, partial(_timed_step, file, gpu_layers, wanted, budget))
        except LlamaCppError:
            if gpu_layers == 0:
                raise
        gpu_layers = fewer
        fewer //= 2


# The rest runs in llama.cpp's process.


def _timed_step(file: GgufFile, gpu_layers: int, wanted: TextToWrite, budget: float) -> Pace:
    from fewbits._engines.llama_cpp.model import loaded_model

    with loaded_model(file.path, file.label, n_gpu_layers=gpu_layers) as model:
        bytes_each = _bytes_of_sequence(model, wanted.sequence_length)
        sequences = wanted.batch_sizes[0]
        # Halving leaves few sizes, so the free memory seldom decides the order of a sum.
        while sequences > 1 and sequences * bytes_each > budget:
            sequences = math.ceil(sequences / 2)

        # Different tokens reach different experts.
        tokens = np.random.default_rng(0).integers(model.vocabulary_size, size=(sequences, 1))
        with _context_to_write(model, wanted.sequence_length, sequences) as context:
            # The first step also reads the weights from the disk.
            context.decode(tokens, 0)
            start = time.perf_counter()
            context.decode(tokens, 1)
            seconds = time.perf_counter() - start
    return Pace(gpu_layers, sequences, sequences * bytes_each, seconds)


def _bytes_of_sequence(model: "Model", length: int) -> float:
    """Ask llama.cpp for the state of one token and of two. Keys and values grow, and a recurrent state does not."""
    from fewbits._engines.llama_cpp.model import llama_cpp

    sizes = []
    with _context_to_write(model, length, 1) as context:
        for position in range(2):
            context.decode(np.zeros((1, 1), np.int64), position)
            sizes.append(llama_cpp.llama_state_seq_get_size(context.pointer, 0))
    by_token = sizes[1] - sizes[0]
    cache = sizes[0] + by_token * _CACHE_STEP * math.ceil(length / _CACHE_STEP)
    # The graph holds the logits, and so does the context.
    logits = 2 * 4 * model.vocabulary_size
    return float(cache + logits)


@contextmanager
def _context_to_write(model: "Model", length: int, sequences: int) -> Iterator["Context"]:
    from fewbits._engines.llama_cpp.model import context_for

    with context_for(model, length, sequences, n_batch=sequences, n_ubatch=sequences) as context:
        yield context


def _continued(file: GgufFile, pace: Pace, starts: Tokens, uniform: NDArray[np.float32]) -> Tokens:
    """Add a token to each of the `starts` for each column of `uniform`, which has the random numbers."""
    from fewbits._engines.llama_cpp.model import loaded_model

    given = starts.shape[1]
    tokens = np.concatenate([starts, np.zeros(uniform.shape, np.int64)], axis=1)
    length = tokens.shape[1]
    with (
        loaded_model(file.path, file.label, n_gpu_layers=pace.gpu_layers) as model,
        _context_to_write(model, length, pace.sequences) as context,
    ):
        for first in range(0, len(tokens), pace.sequences):
            group = tokens[first : first + pace.sequences]
            context.clear()
            for position in range(1, length):
                report_progress(first * length + position * len(group), tokens.size)
                context.decode(group[:, position - 1 : position], position - 1)
                if position >= given:
                    for row, logits in enumerate(context.logits(len(group))):
                        group[row, position] = _drawn_token(logits, uniform[first + row, position - given])
    return tokens


def _drawn_token(logits: NDArray[np.float32], uniform: float) -> int:
    largest = logits.max()
    if not np.isfinite(largest):
        raise ValueError(NOT_FINITE)
    # In float32, a running sum would stop growing at the many unlikely tokens of a large vocabulary.
    cumulative = np.exp(logits - largest).cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(uniform * cumulative[-1], side="right"))

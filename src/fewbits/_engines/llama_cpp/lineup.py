"""The files of a score: checked against each other first, then loaded one at a time, as llama.cpp usually does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.model import Model, llama_cpp, loaded_model
from fewbits._engines.llama_cpp.process import LlamaCppError, Progress
from fewbits._engines.llama_cpp.server import report_label, report_progress
from fewbits._engines.memory import available_memory

Result = TypeVar("Result")

_ALL_LAYERS = -1


class _Outline(NamedTuple):
    """What llama.cpp tells of a file without loading its weights."""

    weight_bytes: int
    layers: int
    vocabulary_size: int
    #: The text of each token that is scored.
    spellings: dict[int, bytes]


class Lineup:
    def __init__(self, reference: GgufFile, actuals: Sequence[GgufFile], tokens: NDArray[Any]) -> None:
        self.reference = reference
        self.actuals = actuals
        used = np.unique(tokens).tolist()
        self._outlines = {file: _outline_of(file, used) for file in dict.fromkeys([reference, *actuals])}
        for actual in actuals:
            self._check_vocabulary(actual)
        # Measured once, so that equal files are loaded alike.
        self._free_memory = available_memory()
        self._finished = 0

    def run(self, file: GgufFile, work: Callable[[Model, Progress], Result]) -> Result:
        """Load the file, and return what `work` makes of it. If a GPU is too small, `work` starts again."""
        report_label(file.label)
        outline = self._outlines[file]
        # Repacking speeds up a processor's products, but copies weights that would otherwise only be mapped.
        repacks = outline.weight_bytes < self._free_memory / 2

        def attempt(gpu_layers: int) -> Result:
            with loaded_model(file.path, file.label, n_gpu_layers=gpu_layers, use_extra_bufts=repacks) as model:
                result = work(model, self._report)
            self._finished += 1
            return result

        for gpu_layers in _gpu_layers_to_try(outline.layers):
            try:
                return attempt(gpu_layers)
            except LlamaCppError:
                continue
        return attempt(0)

    def _report(self, done: int, total: int) -> None:
        report_progress(self._finished * total + done, (1 + len(self.actuals)) * total)

    def _check_vocabulary(self, actual: GgufFile) -> None:
        """A token that is not scored may be spelled otherwise: publishers rename the spare ones."""
        expected = self._outlines[self.reference]
        found = self._outlines[actual]
        refusal = f"{actual.label} cannot be scored against {self.reference.label}"
        if found.vocabulary_size != expected.vocabulary_size:
            sizes = f"{found.vocabulary_size:,} tokens, not {expected.vocabulary_size:,}"
            raise ValueError(f"{refusal}: its vocabulary has {sizes}")
        for token, spelling in expected.spellings.items():
            if found.spellings[token] != spelling:
                theirs, ours = (each.decode(errors="replace") for each in (found.spellings[token], spelling))
                raise ValueError(f"{refusal}: in its vocabulary, token {token} is {theirs!r}, not {ours!r}")


def _gpu_layers_to_try(layers: int) -> list[int]:
    if not llama_cpp.llama_supports_gpu_offload():
        return []
    fewer = dict.fromkeys(layers * eighths // 8 for eighths in (6, 4, 2, 1))
    return [_ALL_LAYERS, *(count for count in fewer if count > 0)]


def _outline_of(file: GgufFile, tokens: list[int]) -> _Outline:
    report_label(file.label)
    with loaded_model(file.path, file.label, vocab_only=True) as model:
        known = [token for token in tokens if token < model.vocabulary_size]
        layers = model.setting("block_count")
        return _Outline(
            weight_bytes=llama_cpp.llama_model_size(model.pointer),
            layers=int(layers) if layers.isdecimal() else 0,
            vocabulary_size=model.vocabulary_size,
            spellings={token: llama_cpp.llama_vocab_get_text(model.vocabulary, token) for token in known},
        )

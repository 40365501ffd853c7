"""Comparing the generation settings of two folders."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fewbits._analysis.differences.config import SETTINGS
from fewbits._analysis.differences.difference import Difference, are_equal, contrast
from fewbits._report.gaps import DIFFERS, HARMLESS
from fewbits._targets.gguf.tokenizer_files import optional_json

#: The generation settings that change even a greedy output, with their defaults.
_GREEDY: dict[str, Any] = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    **dict.fromkeys(("min_new_tokens", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id", "stop_strings")),
}
#: Defaults for what each caller chooses.
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "max_length", "max_new_tokens")


def generation_differences(reference: Path, actual: Path) -> Iterator[Difference]:
    expected, found = (_generation(folder) for folder in (reference, actual))
    for key, default in _GREEDY.items():
        if not are_equal(expected.get(key) or default, found.get(key) or default):
            yield Difference(key, DIFFERS, contrast(expected.get(key), found.get(key)), (SETTINGS,))
    for key in _SAMPLING:
        if not are_equal(expected.get(key), found.get(key)):
            yield Difference(key, HARMLESS, contrast(expected.get(key), found.get(key)))


def _generation(folder: Path) -> dict[str, Any]:
    """Without a file of their own, transformers takes these from config.json."""
    return optional_json(folder / "generation_config.json") or optional_json(folder / "config.json")

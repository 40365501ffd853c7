"""Comparing what two folders state beside config.json: generation, preprocessing, pooling and the model's own code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fewbits._analysis.differences.config import SETTINGS
from fewbits._analysis.differences.difference import Difference, are_equal, contrast
from fewbits._checkpoints.gguf.tokenizer_files import optional_json
from fewbits._file_names import ADAPTER_CONFIG
from fewbits._report.gaps import DIFFERS, HARMLESS, NOT_COMPARED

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
#: Each release of their libraries writes other keys into these, so only the keys that both state are compared.
_OTHER_FILES = ("preprocessor_config.json", "processor_config.json", "1_Pooling/config.json")
_CLASS_NAME = re.compile(r"\w*(_type|_class|_version)|auto_map")


def side_differences(reference: Path, actual: Path, config: dict[str, Any]) -> Iterator[Difference]:
    """`config` is the reference's."""
    expected, found = (_generation(folder) for folder in (reference, actual))
    for key, default in _GREEDY.items():
        if not are_equal(expected.get(key) or default, found.get(key) or default):
            yield Difference(key, DIFFERS, contrast(expected.get(key), found.get(key)), (SETTINGS,))
    for key in _SAMPLING:
        if not are_equal(expected.get(key), found.get(key)):
            yield Difference(key, HARMLESS, contrast(expected.get(key), found.get(key)))

    for name in _OTHER_FILES:
        expected, found = (optional_json(folder / name) for folder in (reference, actual))
        yield from _in_shared_keys(expected, found)

    if (actual / ADAPTER_CONFIG).is_file() and not actual.samefile(reference):
        yield Difference(ADAPTER_CONFIG, NOT_COMPARED, "transformers applies the adapter that lies beside the weights")

    if config.get("auto_map"):
        for path in sorted(reference.glob("*.py")):
            twin = actual / path.name
            if twin.is_file() and twin.read_bytes().splitlines() != path.read_bytes().splitlines():
                yield Difference(path.name, DIFFERS, "the model's code is not the same")


def _generation(folder: Path) -> dict[str, Any]:
    """Without a file of their own, transformers takes these from config.json."""
    return optional_json(folder / "generation_config.json") or optional_json(folder / "config.json")


def _in_shared_keys(reference: dict[str, Any], actual: dict[str, Any]) -> Iterator[Difference]:
    for key, expected in reference.items():
        found = actual.get(key)
        if expected is None or found is None or _CLASS_NAME.fullmatch(key):
            continue
        if isinstance(expected, dict) and isinstance(found, dict):
            yield from _in_shared_keys(expected, found)
        elif isinstance(expected, dict) == isinstance(found, dict) and not are_equal(expected, found):
            yield Difference(key, DIFFERS, contrast(expected, found), (SETTINGS,))

"""The ids at which generation ends, and with which it starts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fewbits._analysis.differences.difference import Difference, contrast
from fewbits._analysis.differences.tokenization import TOKENIZER
from fewbits._checkpoints import Checkpoint
from fewbits._report.gaps import DIFFERS
from fewbits._targets.gguf.tokenizer_files import optional_json


class Ends(NamedTuple):
    #: Those at which a runtime must stop.
    needed: set[int]
    #: Those at which it may.
    allowed: set[int]


def stated_ids(checkpoint: Checkpoint, kind: str) -> list[set[int]]:
    """A folder's "bos" or "eos" ids in each place that has some, the one that transformers generates by first."""
    generation = optional_json(checkpoint.folder / "generation_config.json") if checkpoint.folder else {}
    configs = generation, checkpoint.config, checkpoint.config.get("text_config")
    places = (_as_set(config.get(f"{kind}_token_id")) for config in configs if isinstance(config, dict))
    return [ids for ids in places if ids] or [set()]


def ends_of_folder(checkpoint: Checkpoint, own: int | None, size: int) -> Ends:
    """`own` is the tokenizer's end token, at which vLLM stops too. No id of `size` or more is ever generated."""
    places = [{number for number in ids if 0 <= number < size} for ids in stated_ids(checkpoint, "eos")]
    needed = places[0] | _as_set(own)
    return Ends(needed, needed.union(*places))


def end_difference(reference: Ends, actual: Ends) -> Iterator[Difference]:
    """Where at least one side is a GGUF."""
    if not (reference.needed <= actual.allowed and actual.needed <= reference.allowed):
        yield _differs("eos", reference.needed, actual.needed)


def id_differences(
    reference: Checkpoint, actual: Checkpoint, own: tuple[int | None, int | None]
) -> Iterator[Difference]:
    """For two folders, whose tokenizers' end tokens are `own`. Runtimes read different places, so each counts."""
    expected, found = (stated_ids(side, "eos") for side in (reference, actual))
    everywhere = _as_set(own[0]).union(*expected), _as_set(own[1]).union(*found)
    if expected[0] != found[0]:
        yield _differs("eos", expected[0], found[0])
    elif everywhere[0] != everywhere[1]:
        yield _differs("eos", *everywhere)
    elif own[0] is not None and own[1] is None:
        yield Difference("eos_token_id", DIFFERS, f"the tokenizer's is {contrast(*own)}", (TOKENIZER,))

    first, second = (set[int]().union(*stated_ids(side, "bos")) for side in (reference, actual))
    if first and not second <= first:
        yield _differs("bos", first, second)


def _differs(kind: str, reference: set[int], actual: set[int]) -> Difference:
    detail = contrast(sorted(reference), sorted(actual))
    return Difference(f"{kind}_token_id", DIFFERS, detail, (TOKENIZER, f"tokenizer.ggml.{kind}_token_id"))


def _as_set(ids: Any) -> set[int]:
    return {number for number in (ids if isinstance(ids, list) else [ids]) if type(number) is int}

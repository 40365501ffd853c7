"""Whether the calibration text holds the text that is scored, even where no sample falls on it."""

from collections.abc import Iterator
from itertools import islice

from fewbits._text.pieces import Chat
from fewbits._text.sources import Source, Text

#: Each excerpt costs one search of the whole calibration text.
_EXCERPTS = 12
_EXCERPT_LENGTH = 64
#: Unrelated texts may share anything shorter.
_SHORTEST_EXCERPT = 24
#: They may also share a few excerpts, such as those of a licence.
_SHARE_FOUND = 0.25
_CHARACTERS_PER_TOKEN = 4
#: Passages that are searched at a time.
_BATCH = 256


def holds_start_of(text: Text, evaluation: Text) -> bool:
    """Search all of `text` for excerpts of about as much of `evaluation` as is scored."""
    scored = evaluation.samples * evaluation.seq_len * _CHARACTERS_PER_TOKEN
    return any(_holds(text, _excerpts(source, scored)) for source in evaluation.sources)


def _excerpts(source: Source, extent: float) -> list[str]:
    excerpts = [
        passage[start : start + _EXCERPT_LENGTH]
        for passage in _passages(source, extent)
        for start in range(0, len(passage) - _SHORTEST_EXCERPT + 1, _EXCERPT_LENGTH)
    ]
    distinct = list(dict.fromkeys(excerpts))
    count = min(_EXCERPTS, len(distinct))
    return [distinct[number * len(distinct) // count] for number in range(count)]


def _holds(text: Text, excerpts: list[str]) -> bool:
    found: set[str] = set()
    for source in text.sources:
        passages = _passages(source, source.size)
        while excerpts and (batch := list(islice(passages, _BATCH))):
            joined = "".join(batch)
            found.update(excerpt for excerpt in excerpts if excerpt in joined)
            if len(found) >= _SHARE_FOUND * len(excerpts):
                return True
    return False


def _passages(source: Source, extent: float) -> Iterator[str]:
    """Of a chat, only the last message counts: different chats often share a system prompt or an instruction."""
    size = 0.0
    for piece in source.read():
        yield "".join(piece.contents[-1:]) if isinstance(piece, Chat) else piece.text
        size += piece.size
        if size >= extent:
            return

"""Choosing samples of tokens from a text. Each starts as the model expects a text to start, such as with BOS."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from fewbits._text.pieces import PIECE
from fewbits._text.reader import Reader, ScoredText
from fewbits._text.sources import HELD_BACK, Source, Text
from fewbits._text.tokenizing import Packer

Sample = list[int]


class Samples(NamedTuple):
    chosen: list[Sample]
    #: A few more that overlap none of those.
    held_back: list[Sample]


class Sampler:
    """Where a text has several sources, each gives an equal share of the samples, as far as it can."""

    def __init__(self, packer: Packer, length: int) -> None:
        if length <= len(packer.opening) + len(packer.closing):
            raise ValueError(f"a sample of {length} tokens would hold only special tokens. Raise --seq-len.")
        self._packer = packer
        self._length = length

    def from_start(self, text: Text, fewest: int) -> tuple[list[Sample], ScoredText]:
        """Return consecutive samples, and the text that they were made from."""
        found = []
        parts = []
        for source in text.sources:
            reader = Reader(source, self._packer)
            found.append(self._consecutive(reader, source, text.samples, _fewest_each(text, fewest)))
            parts += reader.parts
        found = _distinct(found)
        counts = _shares(text.samples, [len(each) for each in found])
        return _in_turns([each[:count] for each, count in zip(found, counts, strict=True)]), ScoredText(parts)

    def spread(self, text: Text, fewest: int, avoid: ScoredText | None = None) -> Samples:
        """Return samples from evenly spaced places. Some are held back only if there is room."""
        wanted = text.samples + HELD_BACK
        found = _distinct([self._spaced(source, wanted, _fewest_each(text, fewest), avoid) for source in text.sources])
        counts = _shares(text.samples, [len(each) for each in found])
        spares = _shares(HELD_BACK, [len(each) - count for each, count in zip(found, counts, strict=True)])
        chosen = []
        held_back = []
        for samples, count, spare in zip(found, counts, spares, strict=True):
            taken = [samples[n] for n in _evenly(count + spare, len(samples))]
            held = _evenly(spare, len(taken))
            chosen.append([sample for n, sample in enumerate(taken) if n not in held])
            held_back.append([taken[n] for n in held])
        return Samples(_in_turns(chosen), _in_turns(held_back))

    def _spaced(self, source: Source, count: int, fewest: int, avoid: ScoredText | None) -> list[Sample]:
        reader = Reader(source, self._packer, avoid)
        stride = source.size / count
        samples: list[Sample] = []
        for number in range(count):
            reader.skip_to(number * stride, longest_chat=stride)
            samples += self._cut(reader.tokens(self._length))[:1]
            if len(samples) <= number:
                # There is no room for gaps. The limit is for a large file that has nothing near its end.
                most = 4 * count * (1 + PIECE // self._length)
                return self._consecutive(Reader(source, self._packer, avoid), source, most, fewest, avoid)
        return samples

    def _consecutive(
        self, reader: Reader, source: Source, count: int, fewest: int, avoid: ScoredText | None = None
    ) -> list[Sample]:
        ids = reader.tokens(count * self._length)
        samples = self._cut(ids)[:count]
        if len(samples) >= fewest:
            return samples
        need = {1: "one sample needs", 2: "two samples need"}.get(fewest, f"{fewest} samples need")
        apart = " apart from those that --eval-text scores" if avoid is not None and avoid.was_met else ""
        raise ValueError(
            f"{source.label} is too short: it has {len(ids)} tokens{apart}, and {need} {fewest * self._length}. "
            "Give more text, or a lower --seq-len."
        )

    def _cut(self, ids: list[int]) -> list[Sample]:
        """Return whole samples only."""
        opening = self._packer.opening
        closing = self._packer.closing
        samples: list[Sample] = []
        start = 0
        while True:
            added = [] if ids[start : start + len(opening)] == opening else opening
            if self._packer.overwrites:
                start += len(added)
            stop = start + self._length - len(added) - len(closing)
            if stop > len(ids):
                return samples
            samples.append(added + ids[start:stop] + closing)
            start = stop


def _fewest_each(text: Text, fewest: int) -> int:
    return fewest if len(text.sources) == 1 else 1


def _distinct(found: list[list[Sample]]) -> list[list[Sample]]:
    """A text that is given twice counts once, or what one copy holds back the other would calibrate on."""
    return [samples for number, samples in enumerate(found) if samples not in found[:number]]


def _shares(total: int, available: Sequence[int]) -> list[int]:
    """Deal out `total` in turns, to those that have any left."""
    turns = sorted((turn, number) for number, count in enumerate(available) for turn in range(count))
    takers = [number for _, number in turns[:total]]
    return [takers.count(number) for number in range(len(available))]


def _in_turns(groups: list[list[Sample]]) -> list[Sample]:
    """Work that takes only the first few samples then still sees every source."""
    return [sample for turn in zip_longest(*groups) for sample in turn if sample is not None]


def _evenly(count: int, among: int) -> list[int]:
    """Return the middles of `count` equal parts."""
    return [(2 * number + 1) * among // (2 * count) for number in range(count)]

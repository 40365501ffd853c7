"""llama.cpp's forward pass over one sample, as plain data.

Shapes and strides are in ggml's order, which is NumPy's backwards: the first axis runs along a row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple


class Operand(NamedTuple):
    """A storage's bytes, seen as a tensor. ggml's views, reshapes and permutations only make another of these."""

    storage: int
    offset: int
    #: ggml's number for the type.
    type: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Storage(NamedTuple):
    """A weight, an input, a cache, or the result of an operation."""

    name: str
    whole: Operand
    nbytes: int
    #: For a weight, where llama.cpp's own tensor lies.
    weight_address: int | None


class Operation(NamedTuple):
    #: ggml's name and number for it, such as "MUL_MAT".
    kind: str
    code: int
    parameters: bytes
    sources: tuple[Operand | None, ...]
    result: Operand
    #: Whether it writes into a storage that is there already, such as the cache.
    is_in_place: bool

    def source(self, number: int) -> Operand:
        operand = self.sources[number]
        assert operand is not None
        return operand

    def storages_read(self) -> Iterator[int]:
        # A cast names its own result as a source.
        yield from (source.storage for source in self.sources if source and source != self.result)
        if self.is_in_place:
            yield self.result.storage


@dataclass(frozen=True)
class Graph:
    """An operation's index is its place. A cut at a place lies just before that operation."""

    storages: list[Storage]
    operations: list[Operation]
    #: Each token's logits, or its embedding if the model `embeds`.
    output: Operand
    embeds: bool
    tokens: int

    def is_weight(self, operand: Operand) -> bool:
        return self.storages[operand.storage].weight_address is not None

    def is_needed(self, storage: int, cut: int) -> bool:
        """Tell whether anything after the cut reads the storage."""
        return storage == self.output.storage or self._last_readers.get(storage, -1) >= cut

    def writer_of(self, storage: int, cut: int) -> int | None:
        """Return the place of the last operation before the cut that wrote to the storage."""
        return max((place for place in self._writers.get(storage, ()) if place < cut), default=None)

    def depends_on(self, place: int, earlier: int) -> bool:
        return bool(self._ancestors[place] >> earlier & 1)

    def pruned(self) -> "Graph":
        """Drop what the output does not depend on, such as saving a state for the next batch."""
        last = self.writer_of(self.output.storage, len(self.operations))
        assert last is not None
        kept = [each for place, each in enumerate(self.operations) if place == last or self.depends_on(last, place)]
        return replace(self, operations=kept)

    @cached_property
    def _last_readers(self) -> dict[int, int]:
        return {storage: place for place, each in enumerate(self.operations) for storage in each.storages_read()}

    @cached_property
    def _writers(self) -> dict[int, list[int]]:
        writers: dict[int, list[int]] = {}
        for place, operation in enumerate(self.operations):
            writers.setdefault(operation.result.storage, []).append(place)
        return writers

    @cached_property
    def _ancestors(self) -> list[int]:
        """For each operation, a bit for each one that it depends on."""
        ancestors: list[int] = []
        for place, operation in enumerate(self.operations):
            bits = 0
            for storage in operation.storages_read():
                writer = self.writer_of(storage, place)
                if writer is not None:
                    bits |= ancestors[writer] | 1 << writer
            ancestors.append(bits)
        return ancestors

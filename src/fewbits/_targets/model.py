"""One model, as one target would hold it whatever its tensors' schemes."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._formats import FloatType, Scheme
from fewbits._targets.layout import Assignment, Layout

if TYPE_CHECKING:
    from fewbits._targets.target import Output, Target


class ConfigMismatchError(ValueError):
    """The source's tensors are not those that its config describes, as one target reads that."""


class PresetSize(NamedTuple):
    nbytes: int
    #: The types that the preset counts on for this model.
    types: frozenset[str]


class Outline:
    """A model of which only the names and shapes are known, as from a report. That is enough to plan for it."""

    def __init__(self, source: Checkpoint, target: Target, stored_bytes: int | None = None) -> None:
        self.source = source
        self.target = target
        #: The size of all the source's tensors, if `source` does not have the shapes of them all.
        self._stored_bytes = stored_bytes
        #: The tensors that can be read, with each expert apart where the target quantizes it apart.
        self.matrices = Checkpoint(source.label, [])

    def with_rounded_inputs(self) -> Self:
        """Return this model for a runtime that is going to round the inputs of projections."""
        other = copy.copy(self)
        other.target = replace(self.target, rounds_inputs=True)
        return other

    def matrices_of(self, name: str) -> list[str]:
        """Return the names under which `matrices` has this tensor of the source."""
        return []

    def names_in_target(self, name: str) -> list[str]:
        """Return what the target's files call this tensor of the source, if they have names of their own."""
        return []

    def writes(self, name: str) -> bool:
        """Tell whether the runtime wants this tensor of the source."""
        return True

    def output_bytes(self, assignment: Assignment) -> int:
        """Estimate the size of an export from its tensors alone."""
        nbytes = max(self._stored_bytes or 0, self.source.nbytes)
        for name, scheme in assignment.schemes.items():
            tensor = self.source[name]
            nbytes += self.target.bytes_in(name, tensor.shape, scheme) - tensor.nbytes
        for name, dtype in assignment.dtypes.items():
            tensor = self.source[name]
            nbytes += math.prod(tensor.shape) * dtype.bits // 8 - tensor.nbytes
        return nbytes

    def preset_size(
        self, preset: str, names: Collection[str], pinned: Mapping[str, Scheme | FloatType], *, calibrates: bool
    ) -> PresetSize:
        """Return the size of an export in which the named weights have a preset's types, unless they are pinned."""
        raise ValueError(f"{self.target.name} has no preset {preset} for {self.source.label}")


class TargetModel(Outline, ABC):
    """A model that can be written. Making one refuses a source that the target cannot hold, and it never changes."""

    output: Output

    def with_output(self, output: Output) -> Self:
        """Return this model for another file of a ladder."""
        other = copy.copy(self)
        other.output = output
        return other

    @abstractmethod
    def layout(self, assignment: Assignment) -> Layout:
        """Arrange the tensors for the runtime. Refuse an assignment that no runtime would load."""

    def output_bytes(self, assignment: Assignment) -> int:
        """Return the exact size of all the files."""
        return self.layout(assignment).nbytes

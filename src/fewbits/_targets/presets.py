"""The two kinds of name that a target's users know for a whole model."""

from collections.abc import Iterable
from typing import NamedTuple

from fewbits._formats import ActivationScheme, Scheme


class SizePreset(NamedTuple):
    """A name that stands for the size of a mix of types."""

    #: The one type that it means with `--pure`.
    pure_type: str


class SchemePreset(NamedTuple):
    """A name that stands for one scheme of the projections, and for what the runtime rounds their inputs to."""

    name: str
    weights: Scheme
    activations: ActivationScheme | None = None
    #: The blocks to try where its own does not divide the rows, from the largest down. Each divides those before it.
    smaller_blocks: tuple[int, ...] = ()

    def scheme_for(self, row_lengths: Iterable[int]) -> Scheme:
        """Return the weights' scheme in the largest block that divides all the rows that any of its blocks does.

        The whole model gets one block, since not every loader takes a mix of them.
        """
        if not self.smaller_blocks:
            return self.weights
        blocks = (int(self.weights.format.block), *self.smaller_blocks)
        lengths = {length for length in row_lengths if length % blocks[-1] == 0}
        block = next(block for block in blocks if all(length % block == 0 for length in lengths))
        return Scheme(self.weights.format, scale=self.weights.scale, block=block)


Preset = SizePreset | SchemePreset

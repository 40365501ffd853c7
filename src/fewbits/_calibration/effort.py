"""What each `--effort` does. Nothing here needs torch."""

from typing import NamedTuple

#: Distilling takes a step on each of at most this many samples.
DISTILLING_STEPS = 32


class Effort(NamedTuple):
    #: Sweeps that choose each block again, after GPTQ's first.
    refinements: int
    #: Whether errors are fed across rows too, which takes a backward pass.
    feeds_rows: bool
    #: Samples of the model's own text, as a multiple of `--samples`: with `--text auto`, and added to a file's.
    own_text: float
    added_text: float
    #: Whether channel scales are folded between tensors, after which the original's adapters no longer fit.
    folds_scales: bool = False
    #: Whether a GGUF of few bits then has its blocks' scales distilled from the original, which takes gradients.
    distills: bool = False


EFFORTS = {
    "fast": Effort(refinements=1, feeds_rows=False, own_text=1, added_text=0),
    "default": Effort(refinements=2, feeds_rows=True, own_text=1, added_text=0),
    "max": Effort(refinements=2, feeds_rows=True, own_text=6, added_text=5, folds_scales=True, distills=True),
}


def is_worth_distilling(bits: float, values: int) -> bool:
    """Its gain was measured below three and a half bits a value, where the KL is large."""
    return bits <= 3.5 * values

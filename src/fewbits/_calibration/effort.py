"""What each `--effort` does. Nothing here needs torch."""

from typing import NamedTuple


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


EFFORTS = {
    "fast": Effort(refinements=1, feeds_rows=False, own_text=1, added_text=0),
    "default": Effort(refinements=2, feeds_rows=True, own_text=1, added_text=0),
    "max": Effort(refinements=2, feeds_rows=True, own_text=6, added_text=5, folds_scales=True),
}

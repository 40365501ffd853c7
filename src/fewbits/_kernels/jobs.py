"""The arguments of the quantizing kernels. They hold NumPy arrays for the CPU, and tensors for a GPU."""

from typing import Any, NamedTuple

from fewbits._formats import Scheme


class Shared(NamedTuple):
    """For `block=tensor`: the largest magnitudes above and below zero, and the scale search's best candidate."""

    shared_above: float
    shared_below: float
    shared_attempt: int = 0


class Job(NamedTuple):
    """What to quantize, and how."""

    values: Any
    dtype: str
    scheme: Scheme
    #: float32, in the shape of `values`.
    importance: Any
    #: On a GPU, a 0-d float32 tensor or None.
    tensor_scale: Any
    seed: int
    #: Where `values` is a slab of a larger array: the number of its first block there, and what `shared_scale` gave.
    first_block: int = 0
    shared: Any = None


class Packed(NamedTuple):
    """One row of `codes`, and one item of the others, for each block. Any may skip bytes between blocks, which is how
    an interleaved layout is written in one pass. With one scale for the tensor, the last two have only one item.
    """

    codes: Any
    scales: Any
    zero_points: Any = None


class Panel(NamedTuple):
    """Whole blocks of columns, in the order of rounding. All are dense, and a multiple of `LANES` wide."""

    weights: Any
    #: The value to round: the weight plus the feedback from the current errors outside its block.
    targets: Any
    #: From the Hessian. [i, j] is how a change in the error of column j moves the target of column i, in a later block.
    feedback: Any
    #: Each block's Cholesky factor: U[j, j] on the diagonal, and U[i, j] / U[j, j] above it.
    factors: Any
    #: These three are updated: weight minus decoded value, one uint8 code a value, and int32 codes of the scales.
    #: For a format with records a block is a sub-block, and has four rows of scales: `SUB_BLOCK_NUMBERS`.
    errors: Any
    codes: Any
    scales: Any

"""A named tensor whose values are read only when they are needed."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fewbits._arrays import Array, item_bytes
from fewbits._formats import TILE, TILED, Scheme
from fewbits._ops import Quantized, compare
from fewbits._ops.slabs import Importance, Slabs

#: Values that a thread holds of a large tensor.
SLAB = 1 << 20


class Encoding(NamedTuple):
    """All that decides how one weight is quantized."""

    scheme: Scheme
    tensor_scale: float | None = None
    #: The codes stand for the values over 2^exponent. It is 0 unless the values are out of a float16 scale's reach.
    exponent: int = 0
    seed: int = 0
    device: str | None = None
    importance: Importance | None = None
    #: With `block=tensor`: the largest magnitude that the scale must hold.
    largest: float | None = None
    #: Whether the search goes by `guessed_importance`, for lack of any other.
    guesses_importance: bool = False

    @property
    def rows_together(self) -> int:
        """Rows are quantized in runs of this many."""
        return TILE if self.scheme.format.block == TILED else 1


#: From weights' largest magnitudes, which calibration's channel scales change, to their encodings.
Encoder = Callable[[Mapping[str, float]], Mapping[str, Encoding]]


class Use(NamedTuple):
    """What reads a graph model's weight, whose own name may be only a number."""

    operator: str
    layer: str


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]
    #: The size of one step, if it was stored as integers that `read` decodes.
    scale: float | None = None
    #: Whether `read` maps a file in C order, so that only what is touched takes memory.
    is_mapped: bool = False
    #: Decodes only some of the first axis.
    read_rows: Callable[[int, int], Array] | None = None
    #: The axis that meets the layer's input, where the file says so. It may count from the end.
    input_axis: int | None = None
    #: For a matrix that an export has quantized: how, and the codes and scales of some rows. `read` decodes them.
    encoding: Encoding | None = None
    read_codes: Callable[[int, int], Quantized] | None = None
    use: Use | None = None

    @property
    def nbytes(self) -> int:
        return math.ceil(math.prod(self.shape) * item_bytes(self.dtype))

    @property
    def operator_and_layer(self) -> dict[str, str]:
        """The fields that a report has for a graph model's weight."""
        return {} if self.use is None else self.use._asdict()

    @property
    def can_be_cut(self) -> bool:
        return self.is_mapped or self.read_rows is not None

    def rows(self, start: int, stop: int) -> Array:
        if self.read_rows is not None:
            return self.read_rows(start, stop)
        whole = self.read()
        return whole._replace(data=whole.data[start:stop]) if self.shape else whole

    def rows_like(self, slab: Array, start: int) -> Array:
        """Read the rows that match another tensor's slab, which begins at `start`."""
        return self.rows(start, start + (len(slab.data) if self.shape else 1))

    def held(self) -> "Tensor":
        """Read now, unless it can be read in slabs."""
        if self.can_be_cut:
            return self
        whole = self.read()
        return self._replace(read=lambda: whole)

    def slabs(self, together: int | None = 1, values: int = SLAB) -> Slabs:
        """Cut the tensor into slabs. Each but the last has a multiple of `together` rows; None asks for one slab."""
        count = self.shape[0] if self.shape else 1
        if together is None or not self.can_be_cut or math.prod(self.shape) <= values:
            return Slabs(self.rows, [(0, count)])
        together = math.lcm(together, self.encoding.rows_together if self.encoding else 1)
        step = max(1, values // (math.prod(self.shape[1:]) * together)) * together
        return Slabs(self.rows, [(start, min(start + step, count)) for start in range(0, count, step)])

    def reshaped(self, *shape: int) -> "Tensor":
        def viewed(array: Array, *shape: int) -> Array:
            return array._replace(data=array.data.reshape(shape))

        def read_rows(start: int, stop: int) -> Array:
            return viewed(self.rows(start, stop), stop - start, *shape[1:])

        keeps_rows = self.read_rows is not None and shape[:1] == self.shape[:1]
        return self._replace(
            shape=shape, read=lambda: viewed(self.read(), *shape), read_rows=read_rows if keeps_rows else None
        )


def tensor_by_rows(name: str, shape: tuple[int, ...], dtype: str, read_rows: Callable[[int, int], Array]) -> Tensor:
    return Tensor(name, shape, dtype, lambda: read_rows(0, shape[0] if shape else 1), read_rows=read_rows)


def have_equal_values(first: Tensor, second: Tensor) -> bool:
    second = second.held()
    return all(first.slabs().each(lambda slab, start: compare(slab, second.rows_like(slab, start)).exact))


def overlap(rows: range, start: int, stop: int) -> tuple[int, range]:
    """Return how many of `rows` come before `start`, and those from there to `stop`, counted from `start`."""
    before_start = len(range(rows.start, min(start, rows.stop), rows.step))
    before_stop = len(range(rows.start, min(stop, rows.stop), rows.step))
    count = before_stop - before_start
    if count <= 0:
        return before_start, range(0)
    first = rows.start + before_start * rows.step - start
    return before_start, range(first, first + count * rows.step, rows.step)

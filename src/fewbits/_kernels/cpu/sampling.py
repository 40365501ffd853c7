"""The samplers' loops. A tile at a time, words are made, turned into samples in the first-level cache, and stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits._kernels.arithmetic import laws
from fewbits._kernels.arithmetic.control import Variable, as_long_as, counting, when
from fewbits._kernels.arithmetic.elementary import exp_of_negative
from fewbits._kernels.arithmetic.laws import Attempt, Words
from fewbits._kernels.arithmetic.samples import (
    as_stored,
    binomial_gamma,
    finite,
    generalized_gamma,
    shifted_and_scaled,
    uniform_between,
)
from fewbits._kernels.arithmetic.streams import (
    FIRST_SHARED_LOW,
    FLOAT64_STREAMS,
    MOST_ATTEMPTS,
    OWN_HIGH,
    OWN_LOW,
    Stream,
)
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, constant, full, maximum, minimum, where
from fewbits._kernels.cpu import pool
from fewbits._kernels.cpu.floats import prefetch_floats
from fewbits._kernels.cpu.inversion import Distribution, poisson_by_inversion
from fewbits._kernels.cpu.philox import FILL_STEP, TILE, fill_words, tiles, words_of
from fewbits._kernels.cpu.pieces import PIECE, Blocks, Piece
from fewbits._kernels.cpu.simd import (
    Pointer,
    concat,
    for_each_vector,
    gather,
    inlined,
    kernel,
    load,
    scratch,
    spill,
    store,
    trailing_zeros,
)

#: Samples worked on at a time. Their arithmetic is long chains, and several must be in flight.
_STEP = 2 * LANES
#: The even lanes and then the odd ones, in an order that keeps each within its 128 bits of a register.
_PAIRED = [
    start + lane + odd for odd in (0, 1) for start in range(0, 2 * _STEP, 16) for lane in (0, 2, 8, 10, 4, 6, 12, 14)
]
#: Loops run on to the end of a vector.
_ROOM = TILE + FILL_STEP

#: One number for all samples, or the address of one for each.
Parameter: TypeAlias = Vector | Pointer


class _Variant(NamedTuple):
    law: str
    dtype: str
    has_arrays: bool


def sample(
    law: str, parameters: Sequence[float | NDArray[Any]], seed: int, position: int, out: NDArray[Any], dtype: str
) -> None:
    """Fill the dense `out` with the samples from `position` on. Arrays of parameters broadcast to it."""
    has_arrays = not all(isinstance(parameter, float) for parameter in parameters)
    draw, flat = _draw[_Variant(law, dtype, has_arrays)], out.reshape(-1)
    if not has_arrays:
        numbers, size = np.array(parameters), flat.size
        if size <= PIECE:
            return draw(seed, position, size, numbers, 1, flat)  # type: ignore[no-any-return]
        starts = range(0, size, PIECE)
        pool.run(lambda at: draw(seed, position + at, min(PIECE, size - at), numbers, 1, flat[at:]), starts)
        return None
    sources = [Blocks(np.broadcast_to(parameter, out.shape or (1,)), 1, 1) for parameter in parameters]

    def on_piece(piece: Piece) -> None:
        count = piece.stop - piece.start
        staged = np.empty((len(sources), count + _STEP))
        staged[:, count:] = 1
        for row, source in zip(staged, sources, strict=True):
            part = source.part(piece)
            row[:count].reshape(part.shape)[...] = part
        draw(seed, position + piece.start, count, staged, count + _STEP, flat[piece.start :])

    pool.run(on_piece, sources[0].pieces(*sources[1:], size=PIECE // 4))
    return None


@kernel
def _draw(
    variant: _Variant, seed: int, position: int, count: int, parameters: Pointer, stride: int, out: Pointer
) -> None:
    """Arrays of parameters lie `stride` apart, and are padded with a vector of valid values."""
    _draw_tiles(variant, seed, position, count, parameters, stride, out)


@inlined
def _draw_tiles(
    variant: _Variant, seed: Vector, position: Vector, count: Vector, table: Pointer, stride: Vector, out: Pointer
) -> None:
    draw, arity, most = _LAWS[variant.law]
    rows = [table.of(np.float64) + stride * row for row in range(arity)]
    scalars: list[Parameter] = [] if variant.has_arrays else [row[0] for row in rows]
    with tiles(position, count, most) as (start, size):
        tile = _Tile(seed, position + start, size, variant.dtype, out, start)
        draw(tile, *(scalars or [row + start for row in rows]))


class _Tile(NamedTuple):
    seed: Vector
    position: Vector
    size: Vector
    dtype: str
    out: Pointer
    #: The tile's place in `out`.
    start: Vector

    @property
    def skipped(self) -> Vector:
        """Words of the first step that belong to earlier samples."""
        return self.position & (FILL_STEP - 1)

    def store(self, finish: Callable[..., Vector], *sources: Parameter) -> None:
        """Store `finish` of each sample's values in `sources`."""

        def store_at(index: Vector, lanes: int) -> None:
            prefetch_floats("float64" if self.dtype == "int64" else self.dtype, self.out, self.start + index)
            values = as_stored(self.dtype, finish(*(_at(source, index, lanes) for source in sources)))
            store(self.out.of(values.dtype), self.start + index, values)

        for_each_vector(self.size, LANES, store_at)


class _Source:
    """A tile's words in one stream. Those of the first attempt are made ahead, four samples to a counter."""

    def __init__(self, tile: _Tile, stream: Stream, words: int, words_needed: Operand | None = None) -> None:
        self.tile, self.words, self.is_float64 = tile, words, tile.dtype == "float64"
        self.stream = stream + FLOAT64_STREAMS * self.is_float64
        self.high, self.low = scratch(np.uint32, words * _ROOM), scratch(np.uint32, words * _ROOM)
        #: Words that no sample uses are not made. The last one made stands in for them.
        self.made = full(1, words if words_needed is None else words_needed, np.int64)
        first, count = tile.position - tile.skipped, tile.size + tile.skipped
        for room, part in [(self.high, 0), (self.low, FIRST_SHARED_LOW)][: 1 + self.is_float64]:
            with counting(0, self.made) as word:
                fill_words(room + word * _ROOM, tile.seed, self.stream, first, count, word + part)

    def first_attempt(self, index: Vector, lanes: int = _STEP) -> Words:
        def shared(room: Pointer) -> list[Vector]:
            rows = [room + minimum(word, self.made - 1) * _ROOM for word in range(self.words)]
            return [load(row, index + self.tile.skipped, lanes) for row in rows]

        indices = constant(range(lanes), np.int32) + index
        low = (lambda: shared(self.low)) if self.is_float64 else (lambda: self.own(indices, OWN_LOW))
        return Words(shared(self.high), low, self.is_float64)

    def own(self, indices: Vector, part: Operand) -> list[Vector]:
        """Words from a counter for each sample."""
        steps, room = spill(indices.view(np.uint32)), scratch(np.uint32, self.words * indices.lanes)
        with counting(0, indices.lanes, LANES) as lane:
            words = words_of(self.tile.seed, self.stream, self.tile.position, load(steps, lane, LANES), part)
            for word in range(self.words):
                store(room, lane + word * indices.lanes, words[word])
        return load(room, 0, self.words * indices.lanes).split(indices.lanes)


def _uniform(tile: _Tile, low: Parameter, high: Parameter) -> None:
    source = _Source(tile, Stream.UNIFORM, 1)

    def finish(high_word: Vector, low_word: Vector, low: Vector, high: Vector) -> Vector:
        standard = laws.standard_uniform(Words([high_word], lambda: [low_word], source.is_float64))
        return uniform_between(tile.dtype, standard, low, high)

    tile.store(finish, source.high + tile.skipped, source.low + tile.skipped, low, high)


def _normal(tile: _Tile, loc: Parameter, scale: Parameter) -> None:
    # Samples 2i and 2i + 1 are a pair, so whole steps are turned, whichever of their samples are wanted.
    whole = tile._replace(position=tile.position - tile.skipped, size=tile.size + tile.skipped)
    source = _Source(whole, Stream.NORMAL, 1)
    standard = scratch(np.float64 if source.is_float64 else np.float32, _ROOM)
    with counting(0, whole.size, 2 * _STEP) as index:
        words = source.first_attempt(index, 2 * _STEP)
        pairs = Words(_even_and_odd(words.high), lambda: _even_and_odd(words.low()), words.is_float64)
        store(standard, index, concat(*laws.standard_normals(*pairs.uniforms(0)))[np.argsort(_PAIRED).tolist()])

    tile.store(partial(shifted_and_scaled, tile.dtype), standard + tile.skipped, loc, scale)


def _exponential(tile: _Tile, scale: Parameter) -> None:
    source = _Source(tile, Stream.EXPONENTIAL, 1)
    standard = scratch(np.float64 if source.is_float64 else np.float32, _ROOM)
    with counting(0, tile.size, _STEP) as index:
        store(standard, index, laws.standard_exponential(*source.first_attempt(index).uniforms(0)))
    tile.store(lambda values, scale: shifted_and_scaled(tile.dtype, values, scale * 0, scale), standard, scale)


def _gamma(tile: _Tile, shape: Parameter, scale: Parameter) -> None:
    tile.store(partial(finite, tile.dtype), _gammas(tile, Stream.GAMMA, lambda *given: given, shape, scale))


def _poisson(tile: _Tile, rate: Parameter, stream: Stream = Stream.POISSON) -> None:
    if isinstance(rate, Pointer):
        tile.store(
            lambda counts: counts,
            _until_accepted(_Source(tile, stream, 2), partial(laws.poisson_attempt, poisson_by_inversion), rate),
        )
        return
    with when(rate < laws.LARGE_RATE):
        _poisson_by_table(tile, rate)
    with when(rate >= laws.LARGE_RATE):
        tile.store(lambda counts: counts, _until_accepted(_Source(tile, stream, 2), laws.large_poisson_attempt, rate))


def _poisson_by_table(tile: _Tile, rate: Vector) -> None:
    """`poisson_by_inversion` for one rate: the distribution function becomes thresholds for the words themselves."""
    source, counts = _Source(tile, Stream.POISSON, 1), scratch(np.int32, _ROOM)
    thresholds, size = scratch(np.int32, laws.MOST_STEPS), Variable(full(1, 0, np.int64))
    distribution = Distribution(rate, exp_of_negative(rate))
    with as_long_as(lambda: distribution.is_below(1 - laws.TAIL_WORDS * 2.0**-32)):
        for total in distribution.next_four():
            # The last word whose middle is not above the total, with its top bit flipped to compare as signed.
            thresholds[size.value] = (minimum(total * 2.0**32 - 0.5, 2.0**32 - 1).astype(np.int64) - 2**31).astype(
                np.int32
            )
            size.value += 1
    with counting(0, tile.size, _STEP) as index:
        words = source.first_attempt(index)
        signed, count = (words.high[0] ^ 1 << 31).bits, Variable(full(_STEP, 0, np.int32))
        with counting(0, size.value, 4) as first:
            for step in range(4):
                count.value += (signed > thresholds[first + step]).astype(np.int32)
        with when(laws.in_tail(*words.high), likely=False):
            count.value = poisson_by_inversion(words.uniforms(0)[0], rate).astype(np.int32)
        store(counts, index, count.value)
    tile.store(lambda counts: counts, counts)


def _negative_binomial(tile: _Tile, n: Parameter, p: Parameter) -> None:
    rates = _gammas(tile, Stream.NEGATIVE_BINOMIAL_RATE, binomial_gamma, n, p)
    _poisson(tile, rates, Stream.NEGATIVE_BINOMIAL_COUNT)


def _generalized_negative_binomial(tile: _Tile, mu: Parameter, alpha: Parameter) -> None:
    _poisson(tile, _gammas(tile, Stream.GENERALIZED_RATE, generalized_gamma, mu, alpha), Stream.GENERALIZED_COUNT)


def _gammas(tile: _Tile, stream: Stream, shape_and_scale: Callable[..., Any], *parameters: Parameter) -> Pointer:
    needed = full(1, 4, np.int64)
    if isinstance(parameters[0], Vector):
        needed = where(shape_and_scale(*parameters)[0] < 1, needed, 3)

    def attempt(words: Words, *given: Vector) -> Attempt:
        return laws.gamma_attempt(words, *shape_and_scale(*given))

    return _until_accepted(_Source(tile, stream, 4, needed), attempt, *parameters)


def _until_accepted(source: _Source, attempt: Callable[..., Attempt], *parameters: Parameter) -> Pointer:
    """The tile's samples. Those that are rejected are compacted into full vectors, and tried again."""
    values, pending = scratch(np.float64, _ROOM), scratch(np.int32, _ROOM)
    #: One bit for each sample that was just tried.
    rejected = scratch(np.uint32, _ROOM // _STEP)

    def make(index: Vector, words: Words, given: list[Vector]) -> Vector:
        made = attempt(words, *given)
        rejected[index >> 5] = made.rejected.astype(np.uint32)
        return made.values

    def try_again(index: Vector, number: Vector) -> None:
        indices = load(pending, index, _STEP)
        high = source.own(indices, number * 16 + OWN_HIGH)
        words = Words(high, lambda: source.own(indices, number * 16 + OWN_LOW), source.is_float64)
        results = spill(make(index, words, [p if isinstance(p, Vector) else gather(p, indices) for p in parameters]))
        with counting(0, _STEP) as lane:
            values[pending[index + lane]] = results[lane]

    def close_up(tried: Vector, index_of: Callable[[Vector], Vector]) -> Vector:
        count = Variable(full(1, 0, np.int64))
        with counting(0, tried, 64) as start:
            within = full(1, -1, np.uint64) >> maximum(start + 64 - tried, 0).view(np.uint64)
            bits = Variable(rejected.of(np.uint64)[start >> 6] & within)
            with as_long_as(lambda: bits.value != 0):
                pending[count.value] = index_of(start + trailing_zeros(bits.value).bits)
                count.value += 1
                bits.value &= bits.value - 1
        # Spare lanes try the place just past the tile.
        store(pending, count.value, full(_STEP, source.tile.size, np.int32))
        return count.value

    with counting(0, source.tile.size, _STEP) as index:
        store(values, index, make(index, source.first_attempt(index), [_at(p, index, _STEP) for p in parameters]))
    left, number = Variable(close_up(source.tile.size, lambda at: at.astype(np.int32))), Variable(full(1, 1, np.int64))
    with as_long_as(lambda: (left.value > 0) & (number.value < MOST_ATTEMPTS)):
        with counting(0, left.value, _STEP) as index:
            try_again(index, number.value)
        left.value = close_up(left.value, lambda at: pending[at])
        number.value += 1
    # As rates, the lanes past the end must be harmless.
    store(values, source.tile.size, full(_STEP, 0, np.float64))
    return values


def _at(parameter: Parameter, index: Vector, lanes: int) -> Vector:
    return parameter if isinstance(parameter, Vector) else load(parameter, index, lanes)


def _even_and_odd(words: Sequence[Vector]) -> list[Vector]:
    return words[0][_PAIRED].split(_STEP)


#: Each sampler, its number of parameters and its tile size. Small tiles spread the stores out in time; retries need
#: large ones to fill vectors.
_LAWS: dict[str, tuple[Callable[..., None], int, int]] = {
    "uniform": (_uniform, 2, 256),
    "normal": (_normal, 2, 256),
    "exponential": (_exponential, 1, 256),
    "gamma": (_gamma, 2, TILE),
    "poisson": (_poisson, 1, TILE),
    "negative_binomial": (_negative_binomial, 2, TILE),
    "generalized_negative_binomial": (_generalized_negative_binomial, 2, TILE),
}

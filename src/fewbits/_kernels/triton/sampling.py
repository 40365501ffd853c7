"""The samplers' Triton kernel: one sample in each lane, from the same Philox counters as on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fewbits._kernels.arithmetic import laws
from fewbits._kernels.arithmetic.control import Variable, as_long_as, when
from fewbits._kernels.arithmetic.elementary import exp_of_negative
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
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector, full, where
from fewbits._kernels.triton.launching import Kernel, Word, programs_for, tile_size
from fewbits._kernels.triton.philox import words_from, words_of
from fewbits._kernels.triton.tiles import Buffer, dealt, flat_tile, indices, interleaved, program, shaped

#: A tile is tried again until all its samples are accepted, so rejection samplers get one warp's worth. With more,
#: the negative binomials would spill registers.
_TILE, _REJECTING_TILE = 1024, 64


class _Variant(NamedTuple):
    law: str
    dtype: str
    size: int


def sample(law: str, parameters: Sequence[Any], seed: int, position: int, out: Any, dtype: str) -> None:
    """Fill the dense `out` with the samples from `position` on. Tensors of parameters broadcast to it."""
    rejects, skipped = law not in ("uniform", "normal", "exponential"), position % 4
    size, count = tile_size(_REJECTING_TILE if rejects else _TILE), out.numel()
    given = [each if isinstance(each, float) else each.expand(out.shape).contiguous() for each in parameters]
    arguments = out, Word(seed), Word(position - skipped), Word(skipped), Word(count), *given
    _draw(
        _Variant(law, dtype, size),
        programs_for(count + skipped, size) if count else 0,
        *arguments,
        warps=1 if rejects else 4,
    )


@Kernel
def _draw(
    variant: _Variant, out: Buffer, seed: Vector, first: Vector, skipped: Vector, count: Vector, *parameters: Any
) -> None:
    """Tiles start at a multiple of 4, which is `skipped` positions before the first sample.

    One kernel serves every count and position: each tile decides whether it can store whole vectors.
    """
    law, dtype, size = variant
    aligned = flat_tile(size, count)[0]
    index = aligned - skipped
    exists, tile = (index >= 0) & (index < count), _Tile(seed, first + program() * size, size, dtype == "float64")
    given = [
        where(exists, p.load(index, exists).astype(np.float64), 1.0) if isinstance(p, Buffer) else p for p in parameters
    ]
    samples = as_stored(dtype, _LAWS[law](tile, dtype, *given))
    is_whole = (skipped == 0) & ((program() + 1) * size <= count)
    with when(is_whole):
        out.store(aligned, samples)
    with when(~is_whole):
        out.store(index, samples, exists)


class _Tile(NamedTuple):
    seed: Vector
    position: Vector
    size: int
    is_float64: bool

    def first_attempt(self, stream: Stream, words: int) -> laws.Words:
        def shared(part: int) -> list[Vector]:
            fourth = indices(self.size // 4) * 4 + self.position
            return [words_from(self.seed, self._numbered(stream), fourth, part + word) for word in range(words)]

        low = partial(shared, FIRST_SHARED_LOW) if self.is_float64 else partial(self._own, stream, words, OWN_LOW)
        return laws.Words(shared(0), low, self.is_float64)

    def until_accepted(self, stream: Stream, words: int, attempt: Callable[[laws.Words], laws.Attempt]) -> Vector:
        values, rejected = map(Variable, attempt(self.first_attempt(stream, words)))
        number = Variable(full(1, 1, np.int64))
        with as_long_as(lambda: (rejected.value != 0) & (number.value < MOST_ATTEMPTS)):
            high, low = (partial(self._own, stream, words, number.value * 16 + part) for part in (OWN_HIGH, OWN_LOW))
            made = attempt(laws.Words(high(), low, self.is_float64))
            values.value = where(rejected.value != 0, made.values, values.value)
            rejected.value &= made.rejected
            number.value += 1
        return values.value

    def _own(self, stream: Stream, words: int, part: Operand) -> list[Vector]:
        return words_of(self.seed, self._numbered(stream), indices(self.size) + self.position, part)[:words]

    def _numbered(self, stream: Stream) -> int:
        return stream + FLOAT64_STREAMS * self.is_float64


def _uniform(tile: _Tile, dtype: str, low: Vector, high: Vector) -> Vector:
    return uniform_between(dtype, laws.standard_uniform(tile.first_attempt(Stream.UNIFORM, 1)), *_alike(low, high))


def _normal(tile: _Tile, dtype: str, loc: Vector, scale: Vector) -> Vector:
    words = tile.first_attempt(Stream.NORMAL, 1)
    with shaped(tile.size // 2):
        pairs = laws.Words(dealt(words.high[0], 2), lambda: dealt(words.low()[0], 2), words.is_float64)
        standard = interleaved(laws.standard_normals(*pairs.uniforms(0)))
    return shifted_and_scaled(dtype, standard, *_alike(loc, scale))


def _exponential(tile: _Tile, dtype: str, scale: Vector) -> Vector:
    standard = laws.standard_exponential(*tile.first_attempt(Stream.EXPONENTIAL, 1).uniforms(0))
    return shifted_and_scaled(dtype, standard, scale * 0, scale)


def _gammas(tile: _Tile, stream: Stream, shape: Vector, scale: Vector) -> Vector:
    return tile.until_accepted(stream, 4, lambda words: laws.gamma_attempt(words, *_alike(shape, scale)))


def _poisson(tile: _Tile, stream: Stream, rate: Vector) -> Vector:
    return tile.until_accepted(stream, 2, lambda words: laws.poisson_attempt(_by_inversion, words, _many(rate)))


def _by_inversion(uniform: laws.Uniform, rate: Vector) -> Vector:
    place, count, steps = (
        laws.place_in_distribution(uniform),
        Variable(full(LANES, 0, np.int32)),
        Variable(full(1, 1, np.float64)),
    )
    mass, total = Variable(first := exp_of_negative(rate)), Variable(first)
    with as_long_as(lambda: (total.value < place) & (steps.value < laws.MOST_STEPS)):
        # Asking whether any lane goes on costs more than a step.
        for _ in range(4):
            count.value += (place > total.value).astype(np.int32)
            mass.value *= rate * (1 / steps.value)
            total.value += mass.value
            steps.value += 1
    return count.value.astype(np.float64)


def _alike(first: Vector, second: Vector) -> tuple[Vector, Vector]:
    return (first, second) if first.lanes == second.lanes else (_many(first), _many(second))


def _many(parameter: Vector) -> Vector:
    return Vector(parameter.value, parameter.dtype, LANES)


_LAWS: dict[str, Callable[..., Vector]] = {
    "uniform": _uniform,
    "normal": _normal,
    "exponential": _exponential,
    "gamma": lambda tile, dtype, *given: finite(dtype, _gammas(tile, Stream.GAMMA, *given)),
    "poisson": lambda tile, _, rate: _poisson(tile, Stream.POISSON, rate),
    "negative_binomial": lambda tile, _, *given: _poisson(
        tile, Stream.NEGATIVE_BINOMIAL_COUNT, _gammas(tile, Stream.NEGATIVE_BINOMIAL_RATE, *binomial_gamma(*given))
    ),
    "generalized_negative_binomial": lambda tile, _, *given: _poisson(
        tile, Stream.GENERALIZED_COUNT, _gammas(tile, Stream.GENERALIZED_RATE, *generalized_gamma(*given))
    ),
}

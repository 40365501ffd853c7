"""Choosing the few samples on which layers are tried alone, from a stream of any length."""

import math
import random
from typing import NamedTuple

from fewbits._engines.graphs.graph import Values


class _Kept(NamedTuple):
    #: The lowest keys make a uniform draw.
    key: float
    sample: Values


class Probes:
    """The sample on which the output is worst, since a range may clip only rarely, and a random draw of the others."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.seen = 0
        self._random = random.Random(0)
        self._worst: _Kept | None = None
        self._lowest_sqnr = math.inf
        self._others: list[_Kept] = []

    def offer(self, sample: Values, output_sqnr: float) -> None:
        self.seen += 1
        offered = _Kept(self._random.random(), sample)
        if self._worst is None or output_sqnr < self._lowest_sqnr:
            other = self._worst
            self._worst = offered
            self._lowest_sqnr = output_sqnr
        else:
            other = offered
        if other is not None:
            self._others = sorted([*self._others, other], key=lambda kept: kept.key)[: self.most - 1]

    def samples(self) -> list[Values]:
        """The worst comes first."""
        return [kept.sample for kept in (self._worst, *self._others) if kept is not None]

    def weights(self, count: int) -> list[float]:
        """Say how many samples each of the first `count` stands for. The worst stands only for itself."""
        if count == 1:
            return [1.0]
        return [1.0, *[(self.seen - 1) / (count - 1)] * (count - 1)]

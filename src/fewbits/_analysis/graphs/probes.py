"""Choosing the few samples on which layers are tried alone, from a stream of any length."""

import random
from typing import NamedTuple

import numpy as np

from fewbits._engines.graphs.energy import Energies, largest_share
from fewbits._engines.graphs.graph import Values


class _Kept(NamedTuple):
    #: The lowest keys make a uniform draw.
    key: float
    sample: Values
    noise: Energies


class Probes:
    """The sample with the most error in the output, since a range may clip rarely, and a random draw of the others."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.seen = 0
        self._random = random.Random(0)
        self._worst: _Kept | None = None
        self._others: list[_Kept] = []
        #: The outputs' energies over all samples.
        self._signal: Energies = np.zeros(())
        self._noise: Energies = np.zeros(())

    def offer(self, sample: Values, signal: Energies, noise: Energies) -> None:
        self.seen += 1
        self._signal = self._signal + signal
        self._noise = self._noise + noise
        offered = _Kept(self._random.random(), sample, noise)
        if self._worst is None:
            self._worst = offered
            return
        # Not by the sample's own SQNR, which is lowest where the output happens to be near zero.
        self._worst, other = sorted((self._worst, offered), key=lambda kept: -self._share(kept.noise))
        self._others = sorted([*self._others, other], key=lambda kept: kept.key)[: self.most - 1]

    def samples(self) -> list[Values]:
        """The worst comes first."""
        return [kept.sample for kept in (self._worst, *self._others) if kept is not None]

    def weights(self, count: int) -> list[float]:
        """Say how many samples each of the first `count` stands for. The worst stands only for itself."""
        if count == 1:
            return [1.0]
        return [1.0, *[(self.seen - 1) / (count - 1)] * (count - 1)]

    def output_error(self) -> float:
        """Return the whole model's error over all samples, measured as a layer's effect is."""
        return float(np.sqrt(self._share(self._noise)))

    def _share(self, noise: Energies) -> float:
        return largest_share(noise, self._signal)[1]

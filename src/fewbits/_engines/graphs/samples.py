"""Cutting arrays into the samples that a graph model runs on, and refusing those that it cannot take."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fewbits._checkpoints.files.numpy_files import ArrayStream
from fewbits._engines.graphs.graph import Values
from fewbits._engines.graphs.interface import Input, fits, shape_in_words
from fewbits._words import counted, first_few

#: By the inputs' names, or in their order.
Arrays = Mapping[str, ArrayStream] | Sequence[ArrayStream]
#: What `numpy.savez` calls an array that was given no name.
_UNNAMED = "arr_0"


class Samples:
    """The samples in one set of arrays. `place` is what errors call it.

    A first axis that may have any length is cut into ones, unless the arrays are `one_batch`.
    """

    def __init__(self, arrays: Arrays, inputs: list[Input], place: str, *, one_batch: bool = False) -> None:
        self._inputs = inputs
        self._place = place
        self._arrays = self._for_each_input(arrays)
        # Alone, a vector is more likely a sequence than a batch of numbers.
        keeps_batch = one_batch or all(len(array.shape) < 2 for array in self._arrays.values())
        self._shapes = {
            wanted: self._sample_shape(wanted, array, keeps_batch) for wanted, array in self._arrays.items()
        }
        self.count = self._common_count()

    def __iter__(self) -> Iterator[Values]:
        """Yield the values by the names of the reference's tensors."""
        streams = {}
        for wanted, array in self._arrays.items():
            pieces = array.pieces(math.prod(self._shapes[wanted]))
            streams[wanted] = pieces if array.shape else itertools.repeat(next(pieces))
        for _ in range(self.count):
            sample = {}
            for wanted, stream in streams.items():
                # A copy, since an iterable may fill one buffer again and again.
                values = np.array(next(stream), wanted.dtype).reshape(self._shapes[wanted])
                # A mask may hold minus infinity.
                if wanted.dtype.kind == "f" and not (values < np.inf).all():
                    raise ValueError(f"{self._place} has NaN or infinity in {wanted.name}")
                sample[wanted.tensor] = values
            yield sample

    def _for_each_input(self, arrays: Arrays) -> dict[Input, ArrayStream]:
        if isinstance(arrays, Mapping) and list(arrays) == [_UNNAMED] and len(self._inputs) == 1:
            arrays = [arrays[_UNNAMED]]
        if not isinstance(arrays, Mapping):
            if len(arrays) != len(self._inputs):
                raise self._refusal(f"has {counted(len(arrays), 'array')} without a name")
            return dict(zip(self._inputs, arrays, strict=True))
        by_name = {name: wanted for wanted in self._inputs for name in (wanted.tensor, wanted.name)}
        if unknown := [str(name) for name in arrays if name not in by_name]:
            raise self._refusal(f"has {first_few(unknown)}, which the model has no input for")
        given = {by_name[name]: array for name, array in arrays.items()}
        if missing := [wanted.name for wanted in self._inputs if wanted not in given]:
            raise self._refusal(f"lacks {first_few(missing)}")
        return given

    def _sample_shape(self, wanted: Input, array: ArrayStream, keeps_batch: bool) -> tuple[int, ...]:
        shape = array.shape
        if array.dtype.newbyteorder("=") != wanted.dtype:
            raise self._refusal(f"has {array.dtype.name} for {wanted.name}")
        if 0 in shape:
            raise self._refusal(f"has no values for {wanted.name}")
        if not shape:
            sample = shape
        elif wanted.shape is None:
            sample = shape if keeps_batch else (1, *shape[1:])
        elif len(shape) == len(wanted.shape):
            batch = wanted.shape[0] or (shape[0] if keeps_batch else 1)
            sample = shape if shape[0] % batch else (batch, *shape[1:])
        elif len(shape) > len(wanted.shape):
            sample = shape[1:]
        else:
            sample = (1, *shape)
        if not fits(sample, wanted.shape):
            raise self._refusal(f"has the shape {shape_in_words(shape)} for {wanted.name}")
        return sample

    def _common_count(self) -> int:
        """A single number serves all samples."""
        counts = {
            wanted.name: math.prod(array.shape) // math.prod(self._shapes[wanted])
            for wanted, array in self._arrays.items()
            if array.shape
        }
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count:,} of {name}" for name, count in counts.items())
            raise ValueError(
                f"{self._place} has unequal numbers of samples: {listed}. "
                "If a first axis does not count samples, put one that does before it, in every array."
            )
        return max(counts.values(), default=1)

    def _refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self._place} {fault}. The model takes {'; '.join(map(str, self._inputs))}.")

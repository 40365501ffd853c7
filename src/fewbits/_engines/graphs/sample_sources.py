"""Where a graph model's samples come from: NumPy's files, visq's HDF5, arrays or an iterable."""

import errno
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewbits._arrays import as_array, is_tensor, numpy_dtype
from fewbits._checkpoints.files.numpy_files import ArrayStream, stream_array, stream_npy, stream_npz
from fewbits._engines.graphs.formats import missing_extra
from fewbits._engines.graphs.graph import Values
from fewbits._engines.graphs.interface import Input
from fewbits._engines.graphs.samples import Arrays, Samples
from fewbits._words import cause_of, natural_order

_NUMPY_SUFFIXES = (".npy", ".npz")
_HDF5_SUFFIXES = (".h5", ".hdf5")


class SampleStream(NamedTuple):
    samples: Iterator[Values]
    #: How many there are likely to be, or 0 if that is unknown.
    count: int  # type: ignore[assignment]


def open_samples(given: Any, inputs: list[Input]) -> SampleStream:
    """The names, shapes and types in all files are checked before this returns."""
    if isinstance(given, str | os.PathLike):
        return _checked_first(_reader_of(given, inputs))
    if isinstance(given, Mapping) or hasattr(given, "shape"):
        return _checked_first(lambda: [Samples(_in_memory(given), inputs, "inputs")])
    if not isinstance(given, Iterable):
        raise TypeError(f"inputs must be a path, arrays or an iterable of them, not {type(given).__name__}")
    batches = (
        Samples(_in_memory(batch), inputs, f"item {number} of inputs", one_batch=True)
        for number, batch in enumerate(given)
    )
    return SampleStream(itertools.chain.from_iterable(batches), len(given) if isinstance(given, Sized) else 0)


def _checked_first(read: Callable[[], Iterable[Samples]]) -> SampleStream:
    count = sum(samples.count for samples in read())
    return SampleStream(itertools.chain.from_iterable(read()), count)


def _in_memory(batch: Any) -> Arrays:
    if isinstance(batch, Mapping):
        return {name: _stream_of(array) for name, array in batch.items()}
    return [_stream_of(array) for array in (batch if isinstance(batch, tuple | list) else [batch])]


def _stream_of(array: Any) -> ArrayStream:
    if is_tensor(array):
        values, dtype, _ = as_array(array.detach().cpu(), "a model's input")
        array = values.view(numpy_dtype(dtype))
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"a model's input must be a NumPy array or a torch tensor, not {type(array).__name__}")
    return stream_array(np.asarray(array))


def _reader_of(given: str | os.PathLike[str], inputs: list[Input]) -> Callable[[], Iterable[Samples]]:
    path = Path(os.path.expanduser(given))
    if not os.fspath(given) or not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(given))
    if path.is_dir():
        return partial(_in_folder, path, inputs)
    if path.suffix.lower() in _NUMPY_SUFFIXES:
        return lambda: [_in_numpy_file(path, inputs)]
    if path.suffix.lower() in _HDF5_SUFFIXES:
        return partial(_in_hdf5, path, inputs)
    raise ValueError(f"inputs must be an .npz, an .npy, a folder of those, or visq's .h5, not {given}")


def _in_numpy_file(path: Path, inputs: list[Input]) -> Samples:
    return Samples(stream_npz(path) if path.suffix.lower() == ".npz" else [stream_npy(path)], inputs, str(path))


def _in_folder(folder: Path, inputs: list[Input]) -> Iterator[Samples]:
    files = [path for path in folder.iterdir() if path.suffix.lower() in _NUMPY_SUFFIXES]
    files = sorted((path for path in files if not path.name.startswith(".")), key=lambda path: natural_order(path.name))
    if not files:
        raise ValueError(f"{folder} holds no .npy or .npz files")
    if len(inputs) > 1 and all(path.suffix.lower() == ".npy" for path in files):
        yield Samples({path.stem: stream_npy(path) for path in files}, inputs, str(folder))
    else:
        yield from (_in_numpy_file(path, inputs) for path in files)


def _in_hdf5(path: Path, inputs: list[Input]) -> Iterator[Samples]:
    """The layout is value/SAMPLE/INPUT, with both counted from 0."""
    try:
        import h5py
    except ImportError as error:
        raise missing_extra(f"reading {path}", "circle", error) from None
    try:
        with h5py.File(path, "r") as file:
            samples = file.get("value")
            if not isinstance(samples, h5py.Group):
                raise ValueError(f"{path} is not laid out as visq's data: it has no group named value")
            for name in sorted(samples, key=natural_order):
                place = f"value/{name} in {path}"
                datasets = [samples.get(f"{name}/{number}") for number in range(len(inputs) + 1)]
                arrays = [each[()] for each in datasets if isinstance(each, h5py.Dataset) and each.shape is not None]
                if "rawData" in samples.attrs and len(arrays) == len(inputs):
                    arrays = [_from_raw(array, wanted, place) for array, wanted in zip(arrays, inputs, strict=True)]
                yield Samples([stream_array(np.asarray(array)) for array in arrays], inputs, place, one_batch=True)
    except OSError as error:
        raise ValueError(f"{path} is cut short, damaged or not HDF5: {cause_of(error)}") from None


def _from_raw(stored: Any, wanted: Input, place: str) -> Any:
    """ONE's tools can store each input as bare bytes."""
    content = np.asarray(stored).tobytes()
    try:
        return np.frombuffer(content, wanted.dtype).reshape([length or 1 for length in wanted.shape or ()])
    except ValueError:
        raise ValueError(f"{place} has {len(content):,} raw bytes, which do not make {wanted}") from None

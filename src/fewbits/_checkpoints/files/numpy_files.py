""".npy and .npz files. Arrays are memory-mapped unless the archive compressed them. Pickles are never loaded."""

import io
import math
import os
import tokenize
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fewbits._arrays import Array, as_array
from fewbits._checkpoints.files import archives
from fewbits._checkpoints.files.mapping import check_length, map_array
from fewbits._checkpoints.tensor import Tensor

#: Up to this size, reading a file is quicker than mapping it.
_SMALL_FILE = 1 << 17
#: NumPy's own limit.
_LARGEST_HEADER = 10_000


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    size: int


class ArrayStream(NamedTuple):
    """An array that is read from front to back. Unlike a mapped one's, what has been read leaves memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: Yields the values in C order, so many at a time. That count must divide their number.
    pieces: Callable[[int], Iterator[NDArray[Any]]]


def read_npy(path: Path) -> list[Tensor]:
    with path.open("rb") as file:
        header = _read_header(file, path.stat().st_size, str(path))
    return [_mapped(path.stem, path, 0, header)]


def load_npy(path: str) -> Array:
    """Load one array with little overhead: a dump has thousands, and few different headers."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        os.lseek(descriptor, 0, os.SEEK_SET)
        content = os.read(descriptor, size if size <= _SMALL_FILE else 4096)
    except IsADirectoryError:
        raise ValueError(f"{path} is a folder, not a .npy file") from None
    finally:
        os.close(descriptor)
    header_end = 10 + int.from_bytes(content[8:10], "little")
    header = _known_header(content[:header_end], size)
    if header is None:
        return read_npy(Path(path))[0].read()
    if len(content) < size:
        return _map(Path(path), 0, header)
    order: Any = "F" if header.is_fortran else "C"
    return as_array(np.ndarray(header.shape, header.dtype, content, header.size, order=order), path)


@lru_cache(maxsize=1024)
def _known_header(head: bytes, file_size: int) -> _Header | None:
    """Parse a header. Return None for anything unusual, which is left to the reader that can name the file."""
    try:
        header = _read_header(io.BytesIO(head), file_size, "")
    except ValueError:
        return None
    return None if header.dtype.hasobject else header


def read_npz(path: Path) -> list[Tensor]:
    tensors = []
    with archives.opened(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        offsets = archives.stored_offsets(archive, path)
        if not members and archive.namelist():
            raise ValueError(f"{path} is a zip archive with neither .npy arrays nor a torch checkpoint in it")
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                header = _read_header(file, member.file_size, f"{name} in {path}")
            if member.filename in offsets:
                tensors.append(_mapped(name, path, offsets[member.filename], header))
            else:
                tensors.append(Tensor(name, header.shape, header.dtype.name, partial(_unpack, path, member.filename)))
    return tensors


def stream_array(values: NDArray[Any]) -> ArrayStream:
    def pieces(count: int) -> Iterator[NDArray[Any]]:
        # Unlike a reshape, this copies no more than a piece of a strided array.
        flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
        for start in range(0, values.size, count):
            yield flat[start : start + count]

    return ArrayStream(values.shape, values.dtype, pieces)


def stream_npy(path: Path) -> ArrayStream:
    return _stream(lambda: path.open("rb"), path.stat().st_size, str(path))


def stream_npz(path: Path) -> dict[str, ArrayStream]:
    with archives.opened(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist() if member.filename.endswith(".npy")}
    streams = {}
    for member, size in sizes.items():
        name = member.removesuffix(".npy")
        streams[name] = _stream(partial(_opened_member, path, member), size, f"{name} in {path}")
    return streams


def _stream(opened: Callable[[], AbstractContextManager[IO[bytes]]], file_size: int, label: str) -> ArrayStream:
    with opened() as file:
        header = _read_header(file, file_size, label)
    if header.dtype.hasobject:
        raise ValueError(f"{label} holds pickled objects, which are never loaded")

    def pieces(count: int) -> Iterator[NDArray[Any]]:
        with opened() as file:
            if header.is_fortran:  # Each piece is spread over the whole file.
                yield from stream_array(npy.read_array(file)).pieces(count)
                return
            file.seek(header.size)
            for _ in range(math.prod(header.shape) // count):
                yield np.frombuffer(file.read(count * header.dtype.itemsize), header.dtype)

    return ArrayStream(header.shape, header.dtype, pieces)


@contextmanager
def _opened_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with archives.opened(path) as archive, archive.open(member) as file:
        yield file


def _read_header(file: IO[bytes], file_size: int, label: str) -> _Header:
    try:
        header = _parsed_header(file)
    except (RecursionError, MemoryError):  # What Python's parser raises, for a long chain of operators.
        raise ValueError(f"{label} is damaged: its header is nested too deeply") from None
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        if "f1'" in str(error):  # How NumPy writes E5M2, which it cannot read back.
            raise _untyped(label, 1) from None
        raise ValueError(f"{label} is cut short or damaged: {error}") from None
    if min(header.shape, default=0) < 0:
        raise ValueError(f"{label} is damaged: its shape is {header.shape}")
    if header.dtype.kind == "V" and header.dtype.names is None:
        raise _untyped(label, header.dtype.itemsize)
    if not header.dtype.hasobject:
        check_length(label, file_size, header.size + math.prod(header.shape) * header.dtype.itemsize)
    return header


def _parsed_header(file: IO[bytes]) -> _Header:
    """NumPy would read a header of any claimed length, up to 4 GB, before it looked at that length."""
    is_first_version = npy.read_magic(file) == (1, 0)
    field = file.read(2 if is_first_version else 4)
    length = int.from_bytes(field, "little")
    if length > _LARGEST_HEADER:
        raise ValueError(f"its header claims {length:,} bytes, and the limit is {_LARGEST_HEADER:,}")
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(io.BytesIO(field + file.read(length)))
    return _Header(shape, is_fortran, dtype, file.tell())


def _untyped(label: str, itemsize: int) -> ValueError:
    return ValueError(
        f"{label} holds {itemsize}-byte values of a type that .npy does not record, such as bfloat16 or float8. "
        "Which type is it? Save the array as safetensors, or as float32."
    )


def _mapped(name: str, path: Path, start: int, header: _Header) -> Tensor:
    read = partial(_map, path, start, header)
    return Tensor(name, header.shape, header.dtype.name, read, is_mapped=not header.is_fortran)


def _map(path: Path, start: int, header: _Header) -> Array:
    if header.dtype.hasobject:
        raise ValueError(f"{path} holds pickled objects, which are never loaded")
    data = map_array(path, start + header.size, header.shape, header.dtype, "F" if header.is_fortran else "C")
    return as_array(data, str(path))


def _unpack(path: Path, member: str) -> Array:
    with _opened_member(path, member) as file:
        return as_array(npy.read_array(file, allow_pickle=False), member)

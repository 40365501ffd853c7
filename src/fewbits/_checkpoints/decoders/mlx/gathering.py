"""Views that put a tensor together from its pieces in mlx-lm's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures.mlx.placement import Piece, Placement
from fewbits._arrays import Array, as_array, numpy_dtype
from fewbits._checkpoints.decoders.mlx.codes import Stored
from fewbits._checkpoints.tensor import Tensor, overlap, tensor_by_rows
from fewbits._ops import Quantized


def gathered(name: str, shape: tuple[int, ...], placement: Placement, stored: Mapping[str, Stored]) -> Tensor:
    """Raise ValueError if a piece is not stored, or not in its shape."""
    for piece in placement.pieces:
        if piece.name not in stored:
            raise ValueError(f"it lacks {piece.name}")
        found = stored[piece.name].shape
        of_one = found if placement.expert is None else found[1:]
        if of_one != placement.shape or (placement.expert is not None and placement.expert >= found[0]):
            raise ValueError(f"{piece.name} has the shape {found}, which does not go with the tensors beside it")

    sources = [stored[piece.name] for piece in placement.pieces]
    if len(sources) == 1 and placement.expert is None:
        tensor = sources[0].tensor._replace(name=name)
        if tensor.shape != shape:
            tensor = tensor.reshaped(*shape)._replace(read_codes=None)
        return shifted(tensor, -1) if placement.is_shifted else tensor
    if placement.is_flat:
        flat = [source.tensor.reshaped(math.prod(source.shape)) for source in sources]
        values = _of_pieces(name, (math.prod(shape),), placement.pieces, flat)
        return values._replace(read_rows=None).reshaped(*shape)
    return _of_pieces(name, shape, placement.pieces, [_as_matrix(source) for source in sources])


def plus(values: Array, offset: int) -> Array:
    """Add to each value, and round the sum to the values' own dtype."""
    return as_array((values.converted(np.float32) + offset).astype(numpy_dtype(values.dtype)), "a norm")


def shifted(norm: Tensor, offset: int) -> Tensor:
    return Tensor(norm.name, norm.shape, norm.dtype, lambda: plus(norm.read(), offset))


def with_heads_joined(name: str, keys: Stored, values: Stored) -> Stored:
    """Put together latent attention's one matrix, from [heads, latent, key] and [heads, value, latent]."""
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise ValueError(f"{keys.tensor.name} has the shape {keys.shape}, and {values.tensor.name} {values.shape}")
    heads, latent, key_length = keys.shape
    shape = (heads * (key_length + values.shape[1]), latent)

    def read_rows(start: int, stop: int) -> Array:
        of_keys, of_values = (each.tensor.read().converted(np.float32).reshape(each.shape) for each in (keys, values))
        joined = np.concatenate([of_keys.swapaxes(1, 2), of_values], axis=1)
        return Array(joined.reshape(shape)[start:stop], "float32")

    return Stored(shape, tensor_by_rows(name, shape, "float32", read_rows), keys.is_decoded or values.is_decoded)


def in_own_shape(stored: Stored) -> Tensor:
    """Return the tensor with a stack's experts along its first axis."""
    tensor = stored.tensor
    if tensor.shape == stored.shape:
        return tensor
    height = tensor.shape[0] // stored.shape[0]

    def read_rows(start: int, stop: int) -> Array:
        rows = tensor.rows(start * height, stop * height)
        return rows._replace(data=rows.data.reshape(stop - start, *stored.shape[1:]))

    return tensor_by_rows(tensor.name, stored.shape, tensor.dtype, read_rows)


def _as_matrix(stored: Stored) -> Tensor:
    if len(stored.tensor.shape) <= 2:
        return stored.tensor
    return stored.tensor.reshaped(math.prod(stored.shape[:-1]), stored.shape[-1])


def _of_pieces(name: str, shape: tuple[int, ...], pieces: Sequence[Piece], sources: Sequence[Tensor]) -> Tensor:
    dtypes = {source.dtype for source in sources}
    dtype = sources[0].dtype if len(dtypes) == 1 else "float32"

    def read_pieces(read: Callable[[Tensor, int, int], Any], start: int, stop: int) -> list[tuple[range, Any]]:
        """Return what `read` gives for each piece that has some of these rows, and where that goes among them."""
        found = []
        for piece, source in zip(pieces, sources, strict=True):
            skipped, own = overlap(piece.rows, start, stop)
            if own:
                found.append((own, read(source, piece.first + skipped, piece.first + skipped + len(own))))
        return found

    def read_rows(start: int, stop: int) -> Array:
        found = read_pieces(Tensor.rows, start, stop)
        arrays = [(own, rows.data if rows.dtype == dtype else rows.converted(np.float32)) for own, rows in found]
        return Array(_merged(arrays), dtype)

    def read_codes(start: int, stop: int) -> Quantized:
        found = read_pieces(_codes_of, start, stop)
        first: Quantized = found[0][1]
        if any(rows.scheme != first.scheme for _, rows in found):
            raise ValueError(f"the pieces of {name} are in different formats")
        codes = _merged([(own, rows.codes) for own, rows in found])
        scales = _merged([(own, rows.scales) for own, rows in found])
        rows_shape = (stop - start, *shape[1:])
        return Quantized(codes, scales, shape=rows_shape, scheme=first.scheme, tensor_scale=first.tensor_scale)

    tensor = tensor_by_rows(name, shape, dtype, read_rows)
    has_codes = all(source.read_codes is not None for source in sources)
    return tensor._replace(read_codes=read_codes) if has_codes else tensor


def _codes_of(tensor: Tensor, start: int, stop: int) -> Quantized:
    assert tensor.read_codes is not None
    return tensor.read_codes(start, stop)


def _merged(arrays: Sequence[tuple[range, NDArray[Any]]]) -> NDArray[Any]:
    first = arrays[0][1]
    if len(arrays) == 1:
        return first
    merged = np.empty((sum(len(rows) for rows, _ in arrays), *first.shape[1:]), first.dtype)
    for rows, array in arrays:
        merged[rows.start : rows.stop : rows.step] = array
    return merged

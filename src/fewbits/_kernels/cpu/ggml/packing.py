"""Between tiles of numbers and records. One pair of kernels serves every type, from a table of its fields."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import RECORDS, Format
from fewbits._kernels.arithmetic.control import counting
from fewbits._kernels.arithmetic.vector import LANES, Vector, full
from fewbits._kernels.cpu.ggml.lattice.codes import lattice_of
from fewbits._kernels.cpu.ggml.lattice.entries import ENTRY_SHIFT, codes_to_entries, entries_to_codes, is_flag_stored
from fewbits._kernels.cpu.ggml.numbers import SUB_BLOCK_NUMBERS, numbers_in_block, sub_blocks
from fewbits._kernels.cpu.rows import Rows
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel

#: Records are moved in words of 16 bits, and the largest has 105.
_MOST_WORDS = 128


class _Move(NamedTuple):
    """Bits `low_bit` and up of one number, under `mask`, lie in a record's `word` from `shift` up."""

    number: Any
    low_bit: Any
    mask: Any
    flipped: Any
    word: Any
    shift: Any


def record_bytes(format: Format) -> int:
    return round(format.bits * int(format.block)) // 8


def pack(format: Format, numbers: NDArray[np.int32], records: NDArray[np.uint8]) -> None:
    """`records` has a row for each block, and may skip bytes between them. This uses up the numbers."""
    if format._is_lattice:
        codes_to_entries(format, numbers)
    _move["pack"](*_arguments(format, records), numbers)


def unpack(format: Format, records: NDArray[np.uint8]) -> NDArray[np.int32]:
    """[tiles, numbers, LANES]."""
    numbers = np.zeros((-(-len(records) // LANES), numbers_in_block(format), LANES), np.int32)
    _move["unpack"](*_arguments(format, records), numbers)
    if format._is_lattice:
        entries_to_codes(format, numbers)
    return numbers


def to_records(format: Format, codes: NDArray[np.uint8], sub_block_numbers: NDArray[np.int32]) -> NDArray[np.uint8]:
    """From a matrix of codes, one to a byte, and [rows, sub-blocks in a row, 4] of the other numbers."""
    block, count = int(format.block), codes.size // int(format.block)
    numbers = np.zeros((count + -count % LANES, numbers_in_block(format)), np.int32)
    numbers[:count, :block], numbers[:count, block:] = codes.reshape(count, -1), sub_block_numbers.reshape(count, -1)
    records = np.empty((count, record_bytes(format)), np.uint8)
    pack(format, numbers.reshape(-1, LANES, numbers.shape[1]).swapaxes(1, 2).copy(), records)
    return records.reshape(len(codes), -1)


def sub_block_numbers(format: Format, records: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Those that `to_records` takes, from a matrix's records."""
    blocks = records.reshape(-1, record_bytes(format))
    numbers = unpack(format, blocks)[:, int(format.block) :].swapaxes(1, 2)
    return numbers.reshape(-1, numbers.shape[2])[: len(blocks)].reshape(len(records), -1, len(SUB_BLOCK_NUMBERS))


def _arguments(format: Format, records: NDArray[np.uint8]) -> tuple[Any, ...]:
    moves, sizes = _moves(format), (numbers_in_block(format), record_bytes(format) // 2)
    return moves, len(moves), *sizes, len(records), records, records.strides[0]


@cache
def _moves(format: Format) -> NDArray[np.int32]:
    moves = []
    for field in RECORDS[format.name]:
        low_bit = field.low_bit + (ENTRY_SHIFT if field.kind == "entry" else 0)
        for index, number in _numbers_of_kind(format, field.kind).items():
            byte, bit = field.place(index)
            place = byte // 2, 8 * (byte % 2) + bit
            moves.append(_Move(number, low_bit, (1 << field.bits) - 1, field.flipped, *place))
    return np.array(moves, np.int32)


def _numbers_of_kind(format: Format, kind: str) -> dict[int, int]:
    """From each index that a field's `place` takes, to where that number is among its block's."""
    block = int(format.block)
    if kind == "code":
        return {index: index for index in range(block)}
    if kind == "entry":
        return dict(enumerate(range(0, block, lattice_of(format).group)))
    if kind == "flag":
        return {index: index for index in range(block) if is_flag_stored(lattice_of(format), index)}
    first = block + SUB_BLOCK_NUMBERS.index(kind)
    return {index: first + len(SUB_BLOCK_NUMBERS) * index for index in range(sub_blocks(format))}


@kernel
def _move(
    direction: str,
    moves: Pointer,
    move_count: int,
    number_count: int,
    word_count: int,
    blocks: int,
    records: Pointer,
    stride: int,
    numbers: Pointer,
) -> None:
    for first in range(0, blocks, LANES):
        tile = numbers, first * number_count, records, first * stride
        _move_tile(direction, moves, move_count, word_count, min(LANES, blocks - first), stride, tile)


@inlined
def _move_tile(
    direction: str, moves: Pointer, move_count: Vector, word_count: Vector, blocks: Vector, stride: Vector, tile: Any
) -> None:
    numbers, records = Rows(tile[0].of(np.int32) + tile[1]), tile[2] + tile[3]
    words = Rows.on_stack(_MOST_WORDS, np.int32)
    with counting(0, word_count) as word:
        words.write(word, full(LANES, 0, np.int32))

    def copy_words() -> None:
        with counting(0, blocks) as block, counting(0, word_count) as word:
            record = (records + block * stride).of(np.uint16)
            if direction == "pack":
                record[word] = words.start[word * LANES + block].astype(np.uint16)
            else:
                words.start[word * LANES + block] = record[word].astype(np.int32)

    if direction == "unpack":
        copy_words()
    with counting(0, move_count) as index:
        move = _Move(*(moves.of(np.int32)[index * len(_Move._fields) + n] for n in range(len(_Move._fields))))
        number, word = numbers.read(move.number), words.read(move.word)
        if direction == "pack":
            words.write(move.word, word | (((number >> move.low_bit) & move.mask) ^ move.flipped) << move.shift)
        else:
            numbers.write(move.number, number | (((word >> move.shift) & move.mask) ^ move.flipped) << move.low_bit)
    if direction == "pack":
        copy_words()

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewbits
from fewbits import bucketize, searchsorted
from tests.reference.searching import counted, edges_of
from tests.support import gaussian

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [np.dtype(name) for name in (*INTEGERS, "float16", "float32", "float64", ml_dtypes.bfloat16)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_pair_of_dtypes_compares_exactly(dtype):
    for boundaries in (edges_of(dtype), edges_of(dtype)[::5], edges_of(dtype)[-9:]):
        for other in DTYPES:
            keys = np.tile(edges_of(other), 3)
            for right in (False, True):
                assert searchsorted(boundaries, keys, right=right).tolist() == counted(boundaries, keys, right), other


@given(st.integers(0, 200), st.integers(0, 100), st.integers(1, 4), st.booleans(), st.booleans(), st.booleans())
def test_any_sizes_against_torch(length, count, rows, right, out_int32, has_sorter):
    boundaries, keys = (torch.from_numpy(gaussian(rows, n, seed=n).round(1)) for n in (length, count))
    options = {"right": right, "out_int32": out_int32, "sorter": boundaries.argsort() if has_sorter else None}
    boundaries = boundaries if has_sorter else boundaries.sort().values
    expected = torch.searchsorted(boundaries, keys, **options)
    for result in (
        searchsorted(boundaries, keys, **options),
        searchsorted(boundaries, keys, out=expected * 0, **options),
    ):
        assert result.dtype == expected.dtype and torch.equal(result, expected)


@pytest.mark.parametrize(("rows", "count"), [(1, 100_003), (3, 40_000), (700, 100), (50_000, 1)])
def test_threads_share_rows_and_keys(rows, count):
    boundaries, keys = torch.randn(rows, 50).sort().values, torch.randn(rows, count)
    fewbits.set_num_threads(3)
    assert torch.equal(searchsorted(boundaries, keys), torch.searchsorted(boundaries, keys))


def test_nan_comes_last_and_sides():
    edges, keys = np.array([0, 2, np.nan, np.nan]), np.array([1, 5, np.inf, np.nan])
    assert [searchsorted(edges, keys, side=side).tolist() for side in ("left", "right")] == [[1, 2, 2, 2], [1, 2, 2, 4]]
    assert [bucketize(20, torch.tensor([10, 20, 20, 30]), right=right).tolist() for right in (False, True)] == [1, 3]


def test_python_numbers():
    assert [searchsorted(torch.tensor([10, 200], dtype=torch.uint8), key).item() for key in (300, -1, 10.5)] == [
        2,
        0,
        1,
    ]
    assert [int(searchsorted(edge, 0.7)) for edge in (np.float32([0.7]), torch.tensor([0.7]))] == [1, 0]
    huge = [2**70 - 1, 2**70, 2**70 + 1, 10**400, -(10**400)]
    assert [int(searchsorted(np.array([-math.inf, 2.0**70, math.inf]), key)) for key in huge] == [1, 1, 2, 2, 1]


def test_views_and_out():
    room = np.full(6, -1)
    assert searchsorted(np.array([30, 20, 10], ">i4")[::-1], np.int32([5, 15, 35]), out=room[::2]).base is room
    assert room.tolist() == [0, -1, 1, -1, 3, -1]
    keys = np.arange(50) * 3
    assert searchsorted(np.arange(200) * 2, keys, out=keys).tolist() == np.ceil(np.arange(50) * 1.5).tolist()
    values = torch.randn(5, 40).T
    assert torch.equal(bucketize(values, torch.arange(3.0)), torch.bucketize(values.contiguous(), torch.arange(3.0)))


def test_unsorted_boundaries_stay_in_bounds():
    result = searchsorted(gaussian(1000), gaussian(10_000, seed=1))
    assert result.min() >= 0 and result.max() <= 1000


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("boundaries", "keys", "options", "error", "message"),
    [
        ([1, 2, 3], [1], {"sorter": [1, 2, 3]}, ValueError, "holds 3, out of range"),
        ([1, 2, 3], [1], {"sorter": [-1, 0, 1]}, ValueError, "holds -1"),
        ([1, 2, 3], [1], {"sorter": [0, 1]}, ValueError, "shape"),
        ([1, 2, 3], [1], {"sorter": [0.0, 1, 2]}, TypeError, "integers"),
        ([[1], [2]], [[1]], {}, ValueError, "same dimensions"),
        ([[1], [2]], [1, 2], {}, ValueError, "same dimensions"),
        (1, [1], {}, ValueError, "one row"),
        ([1], [1], {"side": "left", "right": True}, ValueError, "conflicts"),
        ([1], [1], {"side": "Left"}, ValueError, "'Left'"),
        ([1], [1], {"out": [0], "out_int32": True}, TypeError, "int32"),
        ([1], [1], {"out": [0, 0]}, ValueError, "shape"),
        ([1j], [1j], {}, TypeError, "complex"),
    ],
)
def test_bad_arguments(kind, boundaries, keys, options, error, message):
    options = {key: kind(value) if isinstance(value, list) else value for key, value in options.items()}
    with pytest.raises(error, match=message):
        searchsorted(kind(boundaries), kind(keys), **options)

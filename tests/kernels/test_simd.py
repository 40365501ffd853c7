"""The SIMD layer's own rules, in small kernels."""

import operator

import numpy as np
import pytest

from fewbits._kernels.arithmetic.control import rarely
from fewbits._kernels.arithmetic.vector import constant, where
from fewbits._kernels.cpu.simd import Pointer, fold, fold_each, inlined, kernel, load, store
from tests.support import gaussian


@inlined
def _evaluate(case, values, results):
    function, dtype, lanes, rows = case
    result = function(*(load(values.of(dtype), lanes * row, lanes) for row in range(rows)))
    store(results.of(result.dtype), 0, result)


@kernel
def evaluate(case, values: Pointer, results: Pointer):
    _evaluate(case, values, results)


def run(function, values, result_dtype=None):
    values = np.atleast_2d(values)
    results = np.zeros(values.shape[1], result_dtype or values.dtype)
    evaluate[function, values.dtype.name, values.shape[1], len(values)](values, results)
    return results.tolist()


@inlined
def _first(values):
    return load(values.of(np.float32), 0, 4)


@inlined
def _put(values, vector):
    store(values.of(np.float32), 0, vector)


@kernel
def operators_in_a_loop(variant, values: Pointer, times: int):
    vector = _first(values)
    for step in range(times):
        vector += abs(-vector) * 0.5 - step
    _put(values, vector)


def test_operators_work_in_a_kernels_own_loop():
    values = np.float32([8, -8, 0, 16])
    operators_in_a_loop[None](values, 2)
    assert values.tolist() == [17, -3, -1, 35]


def test_nothing_is_promoted_and_nothing_raises():
    assert run(lambda x: x + 1, np.uint64([2**63 + 1, 0])) == [2**63 + 2, 1]
    assert run(lambda x: (x + 1) >> 1, np.uint32([2**32 - 1, 2**31])) == [0, 2**30]
    assert run(lambda x: x >> 1, np.int32([-4, 4])) == [-2, 2]
    assert run(lambda x: x * 0.1, np.float32([9, 13])) == (np.float32([9, 13]) * np.float32(0.1)).tolist()
    assert run(lambda x: 1 / x, np.float32([0, -0.0])) == [np.inf, -np.inf]
    assert run(lambda x: where(x != x, x.bits * 0 + 1, 0), np.float32([np.nan, 1]), np.int32) == [1, 0]


@pytest.mark.parametrize(
    "function",
    [lambda x: x + x.astype(np.float64), lambda x: x.bits + 0.5, lambda x: x if x > 0 else -x, lambda x: x & x],
)
def test_mistakes_are_caught_while_compiling(function):
    with pytest.raises(Exception, match=r"cannot mix|is not an int32|no value at compile time|vectors lack &"):
        run(function, np.float32([1, 2]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_folding_many_vectors_adds_in_the_order_of_folding_one(dtype):
    values = expected = (gaussian(16, 16) * 100).astype(dtype)
    while expected.shape[1] > 1:
        expected = np.add(*np.split(expected, 2, axis=1))
    assert run(lambda *rows: fold_each(rows, operator.add), values) == expected.ravel().tolist()
    assert run(lambda row: fold(row, operator.add), values[0])[0] == expected[0, 0]


def test_a_rare_branch_is_taken_if_any_lane_asks():
    def function(x):
        return rarely(x < 0, lambda: constant([7, 7], np.int32), x)

    assert [run(function, np.int32(pair)) for pair in ([1, 2], [1, -2])] == [[1, 2], [7, 7]]


def test_a_wrong_call_raises():
    for arguments in ([], [np.zeros(4, np.float32), "two"]):
        with pytest.raises(TypeError):
            operators_in_a_loop[None](*arguments)

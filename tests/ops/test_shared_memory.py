"""An `out` whose parts share memory with each other, or with an input."""

import numpy as np
import pytest

import fewbits
from tests.support import assert_same_bytes, gaussian
from tests.support.backends import as_numpy

X = gaussian(8, 32)


@pytest.mark.parametrize("columns", [slice(0, 1), slice(15, 16)])
def test_codes_and_scales_that_overlap_are_refused(backend, columns):
    x = backend.put(X) if backend.device else X
    q = fewbits.quantize(x, "mxfp4")
    out = fewbits.Quantized(q.codes, q.codes[:, columns], shape=X.shape, scheme="mxfp4")
    with pytest.raises(ValueError, match=r"out\.codes and out\.scales share memory"):
        fewbits.quantize(x, "mxfp4", out=out)


def test_zero_points_that_overlap_are_refused():
    q = fewbits.quantize(X, "uint4")
    out = fewbits.Quantized(
        q.codes, q.scales, zero_points=q.scales.view(np.uint8)[:, 1:], shape=X.shape, scheme="uint4"
    )
    with pytest.raises(ValueError, match=r"out\.scales and out\.zero_points share memory"):
        fewbits.quantize(X, "uint4", out=out)


def test_parts_may_be_interleaved_in_one_buffer(backend):
    x, records = X, np.zeros((8, 17), np.uint8)
    if backend.device:
        x, records = backend.put(x), backend.put(records)
    out = fewbits.Quantized(records[:, 1:], records[:, :1], shape=X.shape, scheme="mxfp4")
    assert_same_bytes(as_numpy(fewbits.quantize(x, "mxfp4", out=out)), fewbits.quantize(X, "mxfp4"))


def test_importance_may_lie_where_the_codes_go():
    x, scheme = gaussian(64, 32), "int4:scale=search"
    codes = np.empty((64, 16), np.uint8)
    importance = codes.reshape(-1).view(np.float32)[:32]
    importance[:] = gaussian(32, seed=1) ** 4 + 1
    expected = fewbits.quantize(x, scheme, importance=importance)
    out = fewbits.Quantized(codes, np.empty((64, 1), np.float16), shape=x.shape, scheme=scheme)
    assert_same_bytes(fewbits.quantize(x, scheme, importance=importance, out=out), expected)

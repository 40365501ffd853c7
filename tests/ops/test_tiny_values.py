"""Blocks that are too small for a format's smallest scale."""

import numpy as np
import pytest

import fewbits
from fewbits._formats.table import FORMATS
from tests.support import gaussian

SMALLEST_FLOAT16 = 2.0**-24


def small_rows():
    """Dense, one-sided, constant and sparse rows, from far below the smallest float16 to well above it."""
    dense = gaussian(4, 256)
    sparse = dense * (np.arange(256) % 32 == 0)
    # IQ4_NL is furthest from zero at -4.5 scales, which it rounds to 1.
    worst = np.where(np.arange(256) % 32 == 0, -np.arange(5, 45, 0.5)[:, None], -4.49)
    shapes = np.concatenate([dense, abs(dense), -abs(dense), np.sign(dense[:, :1]) + dense * 0, sparse])
    sizes = 2.0 ** np.array([-120, -40, *np.arange(-6, 12, 0.25)])
    rows = np.concatenate([*(shapes * size for size in sizes), worst, -worst])
    return (rows * SMALLEST_FLOAT16).astype(np.float32)


def assert_no_further_off_than_zeros(x, rounded, scheme):
    block = fewbits.Scheme(scheme).format.block
    blocks = x.astype(float).reshape(-1, block if isinstance(block, int) else x.shape[1])
    errors = blocks - rounded.reshape(blocks.shape)
    assert ((errors**2).sum(axis=1) <= (blocks**2).sum(axis=1)).all()


#: Under `minmax`, zero need not be one of an affine format's levels.
USUAL = [f"{name}:scale=search" if format.has_biases else name for name, format in FORMATS.items()]


@pytest.mark.parametrize("scheme", [*USUAL, "iq4_nl:block=128", "iq4_nl:block=row"])
def test_no_block_is_further_off_than_zeros(scheme):
    x = small_rows()
    assert_no_further_off_than_zeros(x, fewbits.fake_quantize(x, scheme), scheme)


@pytest.mark.parametrize("scheme", ["iq4_nl", "iq4_nl:scale=search"])
def test_iq4_nl_gives_up_only_the_blocks_that_it_cannot_hold(backend, scheme):
    x = small_rows()[::7]
    rounded = backend.fake_quantize(x, scheme)
    assert_no_further_off_than_zeros(x, rounded, scheme)
    is_held = abs(x).reshape(-1, 32).max(axis=1) > 20 * SMALLEST_FLOAT16
    assert rounded.reshape(-1, 32)[is_held].all()

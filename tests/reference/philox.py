"""Philox4x32-10, from the paper's description, in Python integers."""

import numpy as np


def philox(counter, key):
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def words(seed, stream, counters):
    """The four words of counters 0 to `counters` - 1."""
    key = (seed % 2**32, seed >> 32)
    return np.array([philox((index, 0, stream, 0), key) for index in range(counters)], np.int64).reshape(-1, 4)

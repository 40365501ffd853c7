"""Philox, and the statistics of stochastic rounding."""

import numpy as np
import pytest
import torch

import fewbits
from fewbits._kernels.cpu.philox import philox
from fewbits._kernels.cpu.simd import Pointer, inlined, kernel, load, store
from tests.reference import philox as reference
from tests.support import block, gaussian

# From kat_vectors in Random123: counter, key, result.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@inlined
def _philox_in_place(words, seed):
    words = words.of(np.uint32)
    for index, result in enumerate(philox([load(words, 4 * index, 4) for index in range(4)], seed)):
        store(words, 4 * index, result)


@kernel
def philox_in_place(variant, words: Pointer, seed: int):
    _philox_in_place(words, seed)


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_known_answers(counter, key, expected):
    assert list(reference.philox(counter, key)) == expected
    words = np.repeat(np.array(counter, np.uint32), 4)
    philox_in_place[None](words, key[0] | key[1] << 32)
    assert words.tolist() == np.repeat(expected, 4).tolist()


def test_chances_of_moving_away_from_zero():
    x = np.tile(block(6, 0.1, 2.5, 4.5, -4.5, 3), (100_000, 1))
    rounded = fewbits.fake_quantize(x, "mxfp4:rounding=stochastic", seed=0)
    assert (abs(rounded) > abs(x)).mean(axis=0)[:6] == pytest.approx([0, 0.2, 0.5, 0.25, 0.25, 0], abs=0.006)
    assert (rounded[:, 5] == 3).all()


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "mxint8", "nvfp4", "int4"])
def test_the_default_scale_leaves_no_bias(name):
    row = gaussian(128)
    row[::32] = 7, 3.99, -7.9, 5.3
    rounded = fewbits.fake_quantize(np.tile(row, (20_000, 1)), f"{name}:rounding=stochastic", seed=1).astype(np.float64)
    assert (abs(rounded.mean(axis=0) - row) <= 5 * rounded.std(axis=0) / 20_000**0.5 + 2e-5 * abs(row).max()).all()


def test_chances_that_the_stochastic_scale_goes_up():
    x = np.tile(np.stack([block(4 * m) for m in (1.25, 1.5, 1.6, 1.75, 1.9)]), (40_000, 1, 1))
    scales = fewbits.quantize(x, "mx4:scale=stochastic", seed=0).scales
    assert (scales == 128).mean(axis=0).ravel() == pytest.approx([0, 0, 0.2, 0.5, 0.8], abs=0.01)


def test_noise_repeats_with_the_seed_and_nowhere_else():
    x = np.full((4096, 256), 2.5, np.float32)
    first, again, other, fresh, fresh_too = (
        fewbits.fake_quantize(x, "mxfp4:rounding=stochastic", seed=seed) for seed in (5, 5, 5 + 2**32, None, None)
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(first, axis=0)) == len(x)
    assert [(first == other).mean(), (fresh == fresh_too).mean()] == pytest.approx([0.5, 0.5], abs=0.005)


def test_tensors_draw_from_torchs_generator_only_when_they_need_to():
    x = torch.full((64,), 2.5)
    torch.manual_seed(0)
    first, second = (fewbits.fake_quantize(x, "mxfp4:rounding=stochastic") for _ in range(2))
    torch.manual_seed(0)
    fewbits.fake_quantize(x, "mxfp4")
    assert torch.equal(fewbits.fake_quantize(x, "mxfp4:rounding=stochastic"), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("seed", "error"), [(-1, ValueError), (2**64, ValueError), (0.5, TypeError)])
def test_bad_seeds(seed, error):
    with pytest.raises(error):
        fewbits.quantize(block(1), "mxfp4:rounding=stochastic", seed=seed)

"""Inputs and assertions that several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fewbits
from tests.reference import quantizing
from tests.reference.statistics import statistics

ROOT = Path(__file__).parents[2]
TINY_LLAMA = ROOT / "examples" / "tiny-llama"
#: Where `make test` links its build of llama.cpp.
LLAMA_CPP = Path(sys.prefix) / "llama"
FORMATS = list(quantizing.SPECS)
DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64]


def block(*values, length=32, dtype=np.float32):
    return np.array([*values, *[0] * (length - len(values))], dtype)


def gaussian(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def awkward(name, dtype, seed=0):
    """Rows of 96: every binade of the dtype, every tie of the format with its neighbours, zeros, and the extremes."""
    rng, info, spec = np.random.default_rng(seed), ml_dtypes.finfo(dtype), quantizing.SPECS[name]
    exponents = np.linspace(max(info.minexp - info.nmant, -170), min(info.maxexp - 1, 150), 48).round()
    ties = (spec.grid[:-1] + spec.grid[1:]) / 2
    tied = rng.choice(ties[ties < spec.largest], (24, 96)) * rng.choice([-1, 1], (24, 96))
    tied[:, ::16] = spec.largest
    peaks = rng.uniform(0, 1, (12, 96))
    peaks[:, ::16] = rng.choice([1, 2**0.5, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 2 - 2**-7], (12, 6))
    rows = [
        rng.standard_normal((48, 96)) * 2.0 ** exponents[:, None],
        rng.standard_normal((8, 96)) * 2.0 ** rng.integers(-20, 4, (8, 96)),
        tied * 2.0 ** rng.integers(-3, 1, (24, 1)),
        peaks,
        np.tile([0.0, -0.0], (1, 48)),
        rng.choice([-1, 1, 0.7], (1, 96)) * float(info.max),
    ]
    x = np.clip(np.concatenate(rows), -float(info.max), float(info.max)).astype(dtype)
    bits = x.view(f"i{x.itemsize}")
    bits[56:92] += rng.choice([-1, 0, 0, 1], (36, 96)).astype(bits.dtype)
    return x


def spelled(name, **options):
    listed = ",".join(f"{key}={value}" for key, value in options.items() if value is not None)
    return f"{name}:{listed}" if listed else name


def scale_codes(q):
    return np.asarray(q.scales).view(f"u{q.scales.itemsize}")


def assert_same(actual, expected):
    """Equal in dtype, shape and value, with NaN equal to NaN."""
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), strict=True)


def assert_same_bytes(actual, expected):
    assert_same(actual.codes, expected.codes)
    assert_same(scale_codes(actual), scale_codes(expected))
    assert actual.tensor_scale == expected.tensor_scale


def assert_statistics(stats, reference, actual):
    expected = statistics(reference, actual)
    assert stats.sqnr == pytest.approx(expected.pop("sqnr"), abs=1e-9)
    assert {name: getattr(stats, name) for name in expected} == pytest.approx(expected, rel=1e-10, abs=0)


def assert_matches_reference(x, name, *, backend=fewbits, tensor_scale=None, seed=0, **options):
    """Codes, scales, and decoded values by both routes."""
    expected = quantizing.quantize(x, name, tensor_scale=tensor_scale, seed=seed, **options)
    arguments = {"scheme": spelled(name, **options), "tensor_scale": tensor_scale, "seed": seed}
    q = backend.quantize(x, **arguments)
    np.testing.assert_array_equal(scale_codes(q), expected.scales)
    assert_same(q.codes, expected.codes)
    assert (q.tensor_scale or 1.0) == expected.tensor_scale
    assert_same(backend.dequantize(q, dtype=np.float64), expected.decoded)
    narrowed = quantizing.narrow(expected.decoded, x.dtype)
    decoded, faked = backend.dequantize(q), backend.fake_quantize(x, **arguments)
    assert_same(decoded, narrowed)
    assert faked.tobytes() == decoded.tobytes() or np.isnan(narrowed).any()
    assert_same(faked, narrowed)


def write_dump(folder, samples, *, layout="json", scales=None):
    """One of visq's dump folders, from a mapping of arrays for each sample."""
    names = list(dict.fromkeys(name for sample in samples for name in sample))
    for index, sample in enumerate(samples):
        (folder / str(index)).mkdir(parents=True)
        for name, array in sample.items():
            stem = names.index(name) if layout == "json" else name.replace("/", "_")
            np.save(folder / str(index) / f"{stem}.npy", array)
    index = json.dumps({name: n for n, name in enumerate(names)}) if layout == "json" else "\n".join(names)
    (folder / f"tensors.{layout}").write_text(index, encoding="utf-8")
    if scales is not None:
        (folder / "scales.txt").write_text(json.dumps(scales))
    return folder


def run_python(*arguments, cwd=None, **environment):
    """A fresh interpreter."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, **{key: str(value) for key, value in environment.items()}}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True, timeout=600
    )


def output_of(program, **environment):
    done = run_python("-c", program, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()

"""Prints the instruction set, then a hash of every kind of kernel's results, for comparing processors."""

import hashlib

import ml_dtypes
import numpy as np

import fewbits
from fewbits._kernels.cpu import processor
from tests.support import FORMATS, awkward

CASES = [
    ("mx4", np.float32),
    ("mxfp4:scale=stochastic,rounding=stochastic", np.float16),
    ("mxfp6_e3m2:rounding=half_zero,block=48", ml_dtypes.bfloat16),
    ("mxfp8_e5m2", np.float16),
    ("mxint8:scale=search", np.float64),
    ("nvfp4", np.float16),
    ("nvfp4:scale=search", np.float32),
    ("int4", np.float32),
    ("uint4:scale=search", np.float16),
    ("iq4_nl", np.float32),
    ("fp8_e4m3", np.float32),
]

if __name__ == "__main__":
    print(processor().instruction_set)
    for scheme, dtype in CASES:
        x = np.asfortranarray(awkward(name if (name := scheme.partition(":")[0]) in FORMATS else "int4", dtype))
        x[3, 5], x[60, 90] = np.nan, np.inf
        options = {"seed": 1, "tensor_scale": 0.3 if scheme == "nvfp4:scale=search" else None}
        q = fewbits.quantize(x, scheme, **options)
        arrays = q.codes, q.scales, fewbits.dequantize(q), fewbits.fake_quantize(x, scheme, **options)
        digest = hashlib.sha256(b"".join(np.nan_to_num(a.astype(np.float64), nan=0.3).tobytes() for a in arrays))
        figures = fewbits.measure(x[61:-1], scheme, **options), fewbits.compare(x[61:-1], arrays[2][61:-1])
        print(scheme, digest.hexdigest(), *(f"{s.sqnr:.9f} {s.mpeir:.9f} {s.tae:.9g} {s.zeroed}" for s in figures))
    for dtype in (np.float16, np.float64):
        keys, zeros = awkward("int4", dtype)[48:-1], np.zeros(96, dtype)
        places = [fewbits.searchsorted(np.sort(keys.ravel()[:length]), keys) for length in (15, 1000)]
        losses = fewbits.huber_loss(keys, zeros, reduction="none").astype(np.float32)
        print(hashlib.sha256(b"".join(map(np.ndarray.tobytes, places))).hexdigest(), losses.sum())
    rng, shapes = fewbits.random.Generator(0), np.geomspace(0.01, 1e6, 5000)
    draws = (
        rng.normal(size=9999, dtype="float64"),
        rng.uniform(size=999, dtype="float16"),
        rng.negative_binomial(shapes, 0.5),
    )
    narrowed = fewbits.cast(draws[0], "float16", rounding="stochastic", seed=0), fewbits.cast(draws[1], "float8_e4m3fn")
    print(hashlib.sha256(b"".join(map(np.ndarray.tobytes, (*draws, *narrowed)))).hexdigest())

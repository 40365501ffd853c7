"""`compare` against a copy, `diff` on dump folders against NumPy, and the cost of capturing a model's outputs."""

import copy
import json
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fewbits
from figures import Table
from resnet import resnet18
from timing import best_times, use_threads

rng = np.random.default_rng(0)
NUMPY_METRICS = {
    "mpeir": lambda f, q: np.abs(f - q).max() / (f.max() - f.min() + 1e-6),
    "mse": lambda f, q: np.square(f - q).mean(),
    "tae": lambda f, q: np.abs(f - q).sum(),
    "srmse": lambda f, q: np.square(f - q).mean(),
}


def compare():
    x = rng.standard_normal((4096, 4096), dtype=np.float32)
    y, out = x.round(1), np.empty_like(x)
    times = best_times({"copy": lambda: np.copyto(out, x), "compare": lambda: fewbits.compare(x, y)})
    ratio = times["compare"] / times["copy"]
    return ["a copy of one input", f"{ratio:.2f} of the time"]


def with_numpy(fp32, fq):
    """As visq does it: each metric reads the folders for itself."""
    names, results = json.loads((fp32 / "tensors.json").read_text()), {}
    samples = [path.name for path in fp32.iterdir() if path.is_dir()]
    for metric, formula in NUMPY_METRICS.items():
        for name, number in names.items():
            pairs = ([np.load(f"{side}/{sample}/{number}.npy") for side in (fp32, fq)] for sample in samples)
            results[name, metric] = sum(float(formula(*pair)) for pair in pairs) / len(samples)
    scales = json.loads((fq / "scales.txt").read_text())
    return results | {(name, "srmse"): math.sqrt(results[name, "srmse"]) / scales[name] for name in names}


def dumps(sizes, samples):
    with tempfile.TemporaryDirectory() as folder:
        sides = Path(folder, "fp32"), Path(folder, "fq")
        for sample in range(samples):
            for number, size in enumerate(sizes):
                x = rng.standard_normal(size, dtype=np.float32)
                for side, array in zip(sides, (x, x.round(1)), strict=True):
                    (side / str(sample)).mkdir(parents=True, exist_ok=True)
                    np.save(side / str(sample) / f"{number}.npy", array)
        (sides[0] / "tensors.json").write_text(json.dumps({f"t{number}": number for number in range(len(sizes))}))
        (sides[1] / "scales.txt").write_text(json.dumps({f"t{number}": 0.1 for number in range(len(sizes))}))
        ours = {(row["name"], metric): row[metric] for row in fewbits.diff(*sides).rows for metric in NUMPY_METRICS}
        assert all(math.isclose(ours[key], value, rel_tol=1e-5) for key, value in with_numpy(*sides).items())
        times = best_times({"ours": partial(fewbits.diff, *sides), "numpy": partial(with_numpy, *sides)}, rounds=7)
    ratio = times["numpy"] / times["ours"]
    return ["four metrics in NumPy", f"{ratio:.1f} times as fast"]


def capture(threads, count, size):
    use_threads(threads)
    model, batches = resnet18(), [torch.randn(size, 3, 224, 224) for _ in range(count)]
    quantized = copy.deepcopy(model)
    for weight in (weight for weight in quantized.parameters() if weight.ndim > 1):
        weight.data = fewbits.fake_quantize(weight.data, "mxfp4", axis=1)

    @torch.no_grad()
    def forward_passes():
        for batch in batches:
            model(batch), quantized(batch)

    times = best_times(
        {"plain": forward_passes, "diff": lambda: fewbits.diff(model, quantized, inputs=batches)}, rounds=7
    )
    added = 100 * (times["diff"] / times["plain"] - 1)
    return ["the two forward passes", f"{added:.0f}% more"]


if __name__ == "__main__":
    use_threads(1)
    growing = [25_088 << number % 6 for number in range(20)]
    cases = {
        "`compare`, 4096 x 4096": compare,
        "`diff`, dumps of 20 tensors of 25k to 800k values, 8 samples": partial(dumps, growing, 8),
        "`diff`, dumps of 200 tensors of 4k values, 8 samples": partial(dumps, [4096] * 200, 8),
    }
    for threads, in_words in {1: "1 thread", 2: "2 threads"}.items():
        for count, size in ((4, 8), (32, 1), (4, 1)):
            cases[f"`diff`, ResNet-18, {count} batches of {size}, {in_words}"] = partial(capture, threads, count, size)
    table = Table("comparing")
    table.finish(["work", "against", "result"], [[name, *table.measure(name, case)] for name, case in cases.items()])

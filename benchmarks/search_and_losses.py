"""searchsorted and smooth-L1 against NumPy and torch."""

from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from torch.nn import functional

import fewbits
from figures import Table
from timing import best_times, use_threads

rng = np.random.default_rng(0)


def cell(ratios):
    """Give the geometric mean, and the range if there is one."""
    mean = geometric_mean(ratios)
    text = f"{mean:.2f}" if mean < 2 else f"{mean:.1f}"
    if len(ratios) > 1:
        text += f" ({min(ratios):.1f} to {max(ratios):.1f})"
    return text


def speed_up(ours, *peers, **options):
    times = best_times(dict(enumerate((ours, *peers))), **options)
    return min(times[index + 1] for index in range(len(peers))) / times[0]


def flat_search(length, is_sorted):
    boundaries, keys = np.sort(rng.standard_normal(length, dtype="f4")), rng.standard_normal(1_000_000, dtype="f4")
    keys = np.sort(keys) if is_sorted else keys
    peers = (
        partial(np.searchsorted, boundaries, keys),
        partial(torch.searchsorted, *map(torch.from_numpy, (boundaries, keys))),
    )
    return [speed_up(partial(fewbits.searchsorted, boundaries, keys), *peers, rounds=5)]


def batched_search():
    for batch, features, has_sorter in product((8, 16, 32, 64, 128), (64, 256, 1024), (False, True)):
        boundaries, keys = torch.randn(batch, features), torch.randn(batch, features)
        arguments = (boundaries if has_sorter else boundaries.sort().values, keys)
        sorter = boundaries.argsort() if has_sorter else None
        yield speed_up(
            *(partial(module.searchsorted, *arguments, sorter=sorter) for module in (fewbits, torch)), calls=3
        )


def loss(size, dtype, backward=False):
    x, y = torch.randn(size).to(dtype).requires_grad_(backward), torch.randn(size).to(dtype)

    def step(function):
        result = function(x, y)
        return torch.autograd.grad(result, x) if backward else result

    steps = (partial(step, module.smooth_l1_loss) for module in (fewbits, functional))
    return speed_up(*steps, calls=max(1, 1_000_000 // size))


def speed_ups(threads):
    """Return each row's name and its ratios."""
    use_threads(threads)
    lengths = (15, 255, 1024, 1_000_000)
    small = [loss(*case) for case in product((10_000, 100_000), (torch.float64, torch.float32, torch.bfloat16))]
    batched = list(batched_search())
    return [
        *((f"1M random keys in {length:,} boundaries", flat_search(length, is_sorted=False)) for length in lengths),
        *((f"1M sorted keys in {length:,} boundaries", flat_search(length, is_sorted=True)) for length in lengths),
        ("batched search, 30 cells", batched),
        ("its worst cell", [min(batched)]),
        ("smooth-L1 mean, 10k and 100k, three dtypes", small),
        ("its worst cell", [min(small)]),
        ("smooth-L1 mean, 10M float32", [loss(10_000_000, torch.float32)]),
        ("the same, forward and backward", [loss(10_000_000, torch.float32, backward=True)]),
        ("10k float32, forward and backward", [loss(10_000, torch.float32, backward=True)]),
    ]


if __name__ == "__main__":
    table = Table("search-and-losses")
    one_thread = table.measure("one thread", speed_ups, 1)
    two_threads = table.measure("two threads", speed_ups, 2)
    rows = [[name, cell(one), cell(two)] for (name, one), (_, two) in zip(one_thread, two_threads, strict=True)]
    table.finish(["times as fast as the best peer", "one thread", "two threads"], rows)

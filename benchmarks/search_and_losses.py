"""searchsorted and smooth-L1 against NumPy and torch."""

from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from torch.nn import functional

import fewbits
from timing import against, best_times, print_machine, print_table

rng = np.random.default_rng(0)


def row(name, ratios, target=None):
    mean = geometric_mean(ratios)
    spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if len(ratios) > 1 else ""
    return [name, f"{mean:.{1 + (mean < 2)}f}{spread}", against(mean, at_least=target)]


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


def table(threads):
    torch.set_num_threads(threads)
    fewbits.set_num_threads(threads)
    lengths = (15, 255, 1024, 1_000_000)
    small = [loss(*cell) for cell in product((10_000, 100_000), (torch.float64, torch.float32, torch.bfloat16))]
    return [
        *((f"1M random keys in {n:,} boundaries", flat_search(n, False), 8) for n in lengths),
        *((f"1M sorted keys in {n:,} boundaries", flat_search(n, True), None) for n in lengths),
        ("batched search, 30 cells", batched := list(batched_search()), 4),
        ("its worst cell", [min(batched)], 1),
        ("smooth-L1 mean, 10k and 100k, three dtypes", small, 2.5),
        ("its worst cell", [min(small)], 1.2),
        ("smooth-L1 mean, 10M float32", [loss(10_000_000, torch.float32)], 5),
        ("the same, forward and backward", [loss(10_000_000, torch.float32, True)], 2),
        ("10k float32, forward and backward", [loss(10_000, torch.float32, True)], 1),
    ]


if __name__ == "__main__":
    print_machine()
    rows = [[*row(*one), row(*two)[1]] for one, two in zip(table(1), table(2), strict=True)]
    print_table(["times as fast as the best peer", "one thread", "target", "two threads"], rows)

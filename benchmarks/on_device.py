"""What each benchmark measures with `--device`. The host waits for the device before and after every timed run."""

import argparse
import sys
from functools import partial
from itertools import product

import torch
from torch.nn import functional

import fewbits
from fewbits.compat.fbgemm import fp32_to_mx4
from timing import against, best_times, print_table


def run_if_asked(part, description):
    """With `--device`, print that part's table and exit."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", help="cuda, or for the searches mps too")
    parser.add_argument("--values", type=int, default=1 << 28, help="in the largest tensor on the device")
    options = parser.parse_args()
    if options.device:
        device = torch.device(options.device)
        print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, "torch", torch.__version__)
        part(device, options.values)
        sys.exit()


def seconds(device, *cases, calls=10):
    def batch(case):
        for _ in range(calls):
            case()
        getattr(torch, device.type).synchronize(*[device] * (device.type == "cuda"))

    # `best_times` first runs each case untimed, which compiles it.
    return [
        time / calls
        for time in best_times({n: partial(batch, case) for n, case in enumerate(cases)}, rounds=5).values()
    ]


def against_torch(device, cases):
    rows = []
    for name, (ours, theirs) in cases:
        times = seconds(device, ours, theirs)
        rows.append([name, *(f"{time * 1e6:.1f}" for time in times), against(times[1] / times[0], at_least=1)])
    print_table(["microseconds", "fewbits", "torch", "torch's time over ours"], rows)


def quantizing(device, values):
    rows = []
    for dtype, scheme in product(
        (torch.float32, torch.bfloat16), ("mxfp4", "mx4", "mxfp8", "nvfp4", "int4", "fp8_e4m3")
    ):
        x = torch.randn(values // 4096, 4096, device=device, dtype=dtype)
        q, out = fewbits.quantize(x, scheme), torch.empty_like(x)
        encode = partial(fp32_to_mx4, x) if scheme == "mx4" else partial(fewbits.quantize, x, scheme, out=q)
        copy, *times = seconds(device, partial(out.copy_, x), encode, partial(fewbits.dequantize, q, out=out))
        shares = [(x.nbytes + q.nbytes) / time / (2 * x.nbytes / copy) for time in times]
        rows.append([f"{scheme}, {dtype}", *(f"{share:.2f}" for share in shares), against(min(shares), at_least=0.8)])
    print_table(["bytes moved, as a share of a copy's rate", "quantize", "dequantize", "target"], rows)


def comparing(device, values):
    x, y = torch.randn(2, values, device=device)
    work = partial(y.clone().copy_, x), partial(fewbits.compare, x, y), partial(fewbits.measure, x, "mxfp4")
    copy, *times = seconds(device, *work)
    print_table(["copies", "`compare`", "`measure`"], [[f"{values:,} values", *(f"{t / copy:.2f}" for t in times)]])


def analyzing(model, device, _):
    work = (partial(fewbits.analyze, model, device=where) for where in (device, None))
    print_table(
        ["seconds", str(device), "CPU"], [["`analyze`", *(f"{t:.2f}" for t in seconds(device, *work, calls=1))]]
    )


def searching_and_losses(device, values):
    def cases():
        modules = fewbits, torch
        for length in (15, 1024, values >> 8):
            given = torch.randn(length, device=device).sort().values, torch.randn(values >> 8, device=device)
            yield f"{values >> 8:,} keys in {length:,}", [partial(module.searchsorted, *given) for module in modules]
        for rows, length in ((8, 64), (128, 1024)):
            given = torch.randn(2, rows, length, device=device)
            yield (
                f"{rows} x {length}, sorter",
                [partial(m.searchsorted, *given, sorter=given[0].argsort()) for m in modules],
            )
        for size in (values >> 12, values >> 2) if device.type != "mps" else ():
            x, y = (torch.randn(size, device=device, requires_grad=wanted) for wanted in (True, False))
            losses = fewbits.smooth_l1_loss, functional.smooth_l1_loss
            yield f"smooth-L1, {size:,}", [partial(loss, x.detach(), y) for loss in losses]
            yield (
                "with its backward pass",
                [partial(lambda *a: torch.autograd.grad(a[0](*a[1:]), a[1]), f, x, y) for f in losses],
            )

    against_torch(device, cases())


def sampling(device, values):
    size, rng = values >> 4, fewbits.random.Generator(0, device=device)
    full = partial(torch.full, (size,), device=device)
    binomial = torch.distributions.NegativeBinomial(full(5.0), full(0.7), validate_args=False)
    peers = {
        ("uniform",): partial(torch.rand, size, device=device),
        ("normal",): partial(torch.randn, size, device=device),
        ("exponential",): lambda: torch.empty(size, device=device).exponential_(),
        ("gamma", 2.5): partial(torch._standard_gamma, full(2.5)),
        ("poisson", 4): partial(torch.poisson, full(4.0)),
        ("poisson", 100): partial(torch.poisson, full(100.0)),
        ("negative_binomial", 5, 0.3): binomial.sample,
    }
    ours = {key: partial(getattr(rng, key[0]), *key[1:], size=size) for key in peers}
    against_torch(device, [(" ".join(map(str, key)), (ours[key], peers[key])) for key in peers])

"""Send a tensor between two processes as MX4, with gloo on loopback: 4.25 bits a value instead of 32."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed

import fewbits

SHAPE = (256, 1024)
# With its rule spelled out, the scheme does not depend on either side's environment.
SCHEME = "mx4:scale=even"


def main(rank: int, meeting_place: str) -> None:
    distributed.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=2)
    # Both sides make the same tensor, so that the receiver can say how well it arrived.
    gradient = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    if rank == 0:
        q = fewbits.quantize(gradient, SCHEME)
        distributed.send(q.codes, dst=1)
        distributed.send(q.scales, dst=1)
    else:
        rows, columns = SHAPE
        codes, scales = (torch.empty(rows, columns // per_byte, dtype=torch.uint8) for per_byte in (2, 32))
        distributed.recv(codes, src=0)
        distributed.recv(scales, src=0)
        q = fewbits.Quantized(codes, scales, shape=SHAPE, scheme=SCHEME)
        sqnr = fewbits.compare(gradient, fewbits.dequantize(q)).sqnr
        print(f"received {q.nbytes:,} bytes instead of {gradient.nbytes:,}, at SQNR {sqnr:.1f} dB")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, args=(Path(folder, "store").as_uri(),), nprocs=2)

"""What fewbits leaves of a tensor's storage, and the storages and outputs that it refuses."""

import gc
import itertools

import numpy as np
import pytest
import torch

import fewbits
from fewbits._arrays import as_array
from fewbits.compat import fbgemm
from fewbits.random import Generator

CALLS = {
    "quantize": lambda x: fewbits.quantize(x, "nvfp4"),
    "fake_quantize": lambda x: fewbits.fake_quantize(x, "mxfp4"),
    "importance": lambda x: fewbits.fake_quantize(torch.ones(4, 32), "mxfp4:scale=search", importance=x),
    "out": lambda x: fewbits.fake_quantize(torch.ones_like(x), "mxfp4", out=x.detach()),
    "measure": lambda x: fewbits.measure(x, "mxfp4"),
    "compare": lambda x: fewbits.compare(torch.ones(4, 32), x),
    "cast": lambda x: fewbits.cast(x, torch.float16),
    "searchsorted": lambda x: fewbits.searchsorted(torch.ones_like(x), x),
    "loss": lambda x: fewbits.smooth_l1_loss(x, torch.ones_like(x)),
    "parameter": lambda x: Generator(1).poisson(x),
    "fbgemm": fbgemm.fp32_to_mx4,
}
TENSORS = {
    "plain": lambda: torch.ones(4, 32),
    "parameter": lambda: torch.nn.Parameter(torch.ones(4, 32, dtype=torch.bfloat16)),
    "offset": lambda: torch.ones(9, 32)[5:],
    "strided": lambda: torch.ones(32, 8).T[::2],
}


@pytest.mark.parametrize("tensor", TENSORS)
@pytest.mark.parametrize("call", CALLS)
def test_storage_can_be_freed_afterwards_and_is_then_refused(call, tensor):
    x = TENSORS[tensor]()
    CALLS[call](x)
    for size in (x.nbytes - 1, 0):
        x.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="storage was freed"):
            CALLS[call](x)


def test_a_device_refuses_freed_storage_too(triton):
    x = torch.ones(4, 32, device=triton.device)
    fewbits.quantize(x, "mxfp4")
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        fewbits.quantize(x, "mxfp4")


def test_a_loss_refuses_storage_that_was_freed_before_its_backward_pass():
    x = torch.ones(64, requires_grad=True)
    loss = fewbits.smooth_l1_loss(x, torch.zeros(64))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        loss.backward()


def test_a_view_keeps_its_tensors_memory():
    row = as_array(torch.full((1000, 1000), 7.0), "x").data[3]
    gc.collect()
    torch.zeros(1000, 1000)
    assert (row == 7).all()


@pytest.mark.parametrize("as_strided", [torch.as_strided, np.lib.stride_tricks.as_strided])
def test_out_is_refused_exactly_where_it_overlaps_itself(as_strided):
    is_torch, shape = as_strided is torch.as_strided, (2, 3, 2)
    x = (torch if is_torch else np).arange(12.0).reshape(shape)
    for steps in itertools.product((0, 1, 2, 3, 4, 7), repeat=3):
        out = (
            as_strided(torch.zeros(40), shape, steps)
            if is_torch
            else as_strided(np.zeros(40), shape, np.array(steps) * 8)
        )
        if len({np.dot(index, steps) for index in np.ndindex(shape)}) < 12:
            with pytest.raises(ValueError, match="share memory"):
                fewbits.fake_quantize(x, "mxfp8", out=out)
        else:
            assert (fewbits.fake_quantize(x, "mxfp8", out=out) == x).all()

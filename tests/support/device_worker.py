"""A process in which fewbits takes the second device for a GPU. So does the process that it starts for llama.cpp."""

import logging
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from fewbits._engines.llama_cpp import process
from fewbits._kernels.jobs import Panel
from fewbits._ops import backends
from fewbits._ops.backends.copying import CopyingBackend
from tests.support import second_device
from tests.support.second_device import LOG, NAME, OnDevice

#: What rounds on the device: the CPU's kernels in place of Triton's, which are slow in its interpreter; those; nothing.
STAND_IN, INTERPRETER, NO_TRITON = "stand-in", "interpreter", "no Triton"


class DeviceWorker:
    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function, kernels=STAND_IN):
        """Return `function()` and the device's log. Fail on anything that a GPU would refuse, or do in TF32."""
        result, log = self._pool.submit(_observed, function, kernels).result()
        assert not log.faults
        return result, log

    def close(self):
        self._pool.shutdown()


class _StandIn(CopyingBackend):
    def __init__(self, device):
        super().__init__(device)
        self.kernel_device = device

    def round_panel(self, panel, *arguments):
        LOG.panels += 1
        backends.CPU.round_panel(Panel._make(part.hidden for part in panel), *arguments)


def _observed(function, kernels):
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    second_device.install()
    # As many a training script does.
    torch.set_float32_matmul_precision("high")
    # A run that is watched also times a piece of its work on the device.
    logging.getLogger("fewbits").setLevel(logging.INFO)
    LOG.take()
    with _as_a_gpu(kernels):
        result = function()
    assert torch.backends.cuda.matmul.allow_tf32
    return result, LOG.take()


@contextmanager
def _as_a_gpu(kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "_GPU", NAME)
        patch.setattr("fewbits._engines.precision._has_avx512_bfloat16", lambda: False)
        # A CPU spills all its activations then. The device has no such limit.
        patch.setattr("fewbits._engines.memory._MOST_ACTIVATIONS", 0)
        patch.setattr(process._Process, "call", _observing(process._Process.call, kernels))
        if kernels == STAND_IN:
            patch.setattr(backends, "_has_triton", lambda: True)
            patch.setattr(backends, "_triton_backend", _StandIn)
        elif kernels == INTERPRETER:
            from fewbits._kernels.triton import launching

            patch.setattr(launching, "launch", partial(_launch, launching.launch))
        else:
            patch.setattr(backends, "_has_triton", backends._has_triton.__wrapped__)
            patch.setitem(sys.modules, "triton", None)
        yield


def _observing(call, kernels):
    def observed_call(self, label, function, progress):
        kind, content = call(self, label, partial(_observed, function, kernels), progress)
        if kind == "returned":
            content, log = content
            LOG.extend(log)
        return kind, content

    return observed_call


def _launch(launch, kernel, programs, arguments, warps):
    tensors = [each for each in arguments if torch.is_tensor(each)]
    assert all(isinstance(each, OnDevice) for each in tensors), "a kernel got the address of a CPU tensor"
    LOG.panels += "round_panel" in kernel.fn.__name__
    with torch.device("cpu"):
        return launch(kernel, programs, [getattr(each, "hidden", each) for each in arguments], warps)

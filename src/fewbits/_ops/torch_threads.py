"""Running our kernels on torch's OpenMP threads while a model runs.

Those threads busy-wait between operations, so threads of our own would compete with them for the cores.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from fewbits._kernels.cpu.pool import lent_threads

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def torchs_threads() -> AbstractContextManager[None]:
    try:
        # The entry point of an OpenMP parallel region, in whichever runtime torch was linked with.
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return nullcontext()
    parallel.argtypes, parallel.restype = (_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None

    def on_each_thread(function: Callable[[], None]) -> None:
        errors: list[BaseException] = []

        def task(_: int | None) -> None:
            try:
                function()
            except BaseException as error:  # Nothing may unwind through OpenMP.
                errors.append(error)

        parallel(_Task(task), None, torch.get_num_threads(), 0)
        if errors:
            raise errors[0]

    return lent_threads(on_each_thread)

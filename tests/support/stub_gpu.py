"""An H100 that runs nothing: Triton compiles, loads and launches for it, through cuda/libcuda.c, on CPU tensors."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

STREAM = 0x5EED
_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_char_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64))
)


class StubGpu:
    """Make it before Triton is imported. From then on, every call on tensors goes to it."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        path, source = Path(self._folder.name, "libcuda.so.1"), Path(__file__).parent / "cuda" / "libcuda.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        os.environ.update(TRITON_LIBCUDA_PATH=self._folder.name, TRITON_INTERPRET="0", FEWBITS_BACKEND="triton")

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        from fewbits._ops import backends

        driver = CudaDriver()
        # A CPU tensor's `get_device()` is -1.
        driver.get_current_device = lambda: -1
        driver.get_current_stream = lambda device: STREAM
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        backends.uses_triton = lambda device: True

    def on_launch(self, function):
        """Has each launch call `function(name, programs, threads, stream, parameter)`, the last taking an index."""

        def report(config, name, parameters):
            function(name.decode(), config[0], config[3], config[8], lambda index: parameters[index][0])

        self._callback = _OnLaunch(report)
        ctypes.c_void_p.in_dll(self._library, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value

"""Compiles kernels for aarch64, as pickled requests come in. Under emulation each would take ten seconds."""

import os
import pickle
import sys
from importlib import import_module
from unittest import mock

from llvmlite import binding

from fewbits._kernels.cpu.simd import processor

TRIPLE = "aarch64-unknown-linux-gnu"
os.environ["NUMBA_CPU_NAME"] = "generic"
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
with mock.patch.object(binding, "get_process_triple", return_value=TRIPLE):
    machine = processor().machine()
# Numba, which is yet to be imported, links what it compiles for the host too. Like Arm, that must convert float16.
os.environ["NUMBA_CPU_FEATURES"] = "+avx,+f16c"

while sys.stdin.buffer.peek():
    source, name, variant = pickle.load(sys.stdin.buffer)
    module = getattr(import_module(source), name)._module(variant)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    pickle.dump(machine.emit_object(module), sys.stdout.buffer)
    sys.stdout.flush()

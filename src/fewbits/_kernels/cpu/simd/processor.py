"""The processor that kernels are compiled for: this one, unless Numba's variables name another."""

import os
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding


class Processor(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def instruction_set(self) -> str:
        if not self.is_x86:
            return "NEON" if self.is_arm else "generic"
        names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX"}
        return next((name for feature, name in names.items() if self._has(feature)), "SSE2")

    @property
    def register_bytes(self) -> int:
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def converts_float16(self) -> bool:
        """Without this, LLVM would call helpers that the process does not have."""
        return self.is_arm or (self._has("f16c") and self._has("avx"))

    @property
    def gains_from_int16(self) -> bool:
        """Whether it multiplies matrices faster in int16 than in float32. AVX-512 without VNNI does not."""
        return self._has("avx512vnni") if self._has("avx512f") else self._has("avx2")

    def machine(self) -> Any:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        return binding.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=3, jit=True, reloc="static" if self.is_x86 else "default"
        )

    def _has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"


@cache
def processor() -> Processor:
    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu.lower() == "generic" else _host_features()
    return Processor(binding.get_process_triple(), cpu, features)


def _host_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot ask every operating system.
        return ""

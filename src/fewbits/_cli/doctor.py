"""`fewbits doctor`."""

import platform
from importlib import metadata

import numpy as np

from fewbits._cli.devices import backend_of, devices, faults_on
from fewbits._cli.output import plain_console
from fewbits._engines.llama_cpp.process import LlamaCppError, in_llama_cpp, is_installed
from fewbits._engines.llama_cpp.trial_run import has_gpu, installed_version
from fewbits._kernels import cpu
from fewbits._ops import dequantize, fake_quantize, measure, quantize
from fewbits._report.terminal import table
from fewbits._version import __version__
from fewbits._words import printable

_PACKAGES = ("numpy", "ml_dtypes", "numba", "llvmlite", "huggingface_hub", "torch", "triton")

#: A block, and what it must decode to. Each has ties, and all but the last saturate.
_KNOWN_ANSWERS: dict[str, tuple[list[float], list[float]]] = {
    "mxfp4": ([7, 0.25, 0.75, 2.5, 3.5, 5, -1.75], [6, 0, 1, 2, 4, 4, -2]),
    "mx4:scale=floor": ([7, 0.25, 0.75, 2.5, 3.5, 5, -1.75], [6, 0.5, 1, 3, 4, 6, -2]),
    "mxfp8": ([500, -470, 1.0625, 1.1875], [448, -448, 1, 1.25]),
    "nvfp4": ([2688, 448 * 1.25, -448 * 2.5, 100], [2688, 448, -896, 0]),
}
#: Enough values for several threads.
_ROWS = 1 << 15


def run() -> int:
    processor = cpu.processor()
    findings = table("fewbits", __version__, left=(0, 1))
    findings.add_row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        findings.add_row(package, _version_of(package))
    findings.add_row("llama.cpp", _llama_cpp_in_words())
    findings.add_row("instruction set", f"{processor.instruction_set} ({processor.cpu})")
    findings.add_row("threads", str(cpu.num_threads()))
    found = dict(devices())
    findings.add_row("backends", ", ".join(dict.fromkeys(["cpu", *map(backend_of, found)])))
    findings.add_row("kernel cache", str(cpu.cache_folder() or "nowhere is writable; set FEWBITS_CACHE_DIR"))
    console = plain_console()
    console.print(findings)
    failures = [f"{scheme} ({fault})" for scheme in _KNOWN_ANSWERS if (fault := _fault_in(scheme))]
    passed = f"ok: {len(_KNOWN_ANSWERS)} schemes gave their known answers"
    console.print(f"self-check       {'FAILED: ' + ', '.join(failures) if failures else passed}")
    for device, name in found.items():
        failures += (faults := faults_on(device))
        verdict = f"FAILED: {', '.join(faults)}" if faults else "ok: it agrees with the CPU"
        console.print(f"{device:<17}{name}: {verdict}")
    return 1 if failures else 0


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _llama_cpp_in_words() -> str:
    if not is_installed():
        return "not installed"
    try:
        version = in_llama_cpp("its own start", installed_version)
        devices = "with GPU support" if in_llama_cpp("its own start", has_gpu) else "CPU only"
    except (ImportError, OSError, LlamaCppError) as error:
        return printable(str(error))
    return f"{version.removeprefix('llama.cpp ')}, {devices}"


def _fault_in(scheme: str) -> str | None:
    x, expected = (
        np.tile(np.array(row + [0] * (32 - len(row)), np.float32), (_ROWS, 1)) for row in _KNOWN_ANSWERS[scheme]
    )
    try:
        checks = {
            "quantize": np.array_equal(dequantize(quantize(x, scheme)), expected),
            "fake_quantize": np.array_equal(fake_quantize(x, scheme), expected),
            "measure": measure(x, scheme).tae == np.abs(x - expected).sum(dtype=np.float64),
        }
    except Exception as error:  # A broken compiler is just what this command is for.
        return f"{type(error).__name__}: {error}"
    return ", ".join(name for name, passed in checks.items() if not passed) or None

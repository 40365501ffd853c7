"""The disk cache of compiled kernels, so that a later process neither compiles nor even imports Numba.

Numba's own cache would miss an edit to an inlined function in another file, and needs Numba loaded to read it.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from fewbits._files import write_atomically
from fewbits._kernels.cpu.simd.processor import processor

_PACKAGE = Path(__file__).parents[3]
_DIGEST_BYTES = 32


def cache_folder() -> Path | None:
    """Where new kernels are kept, or None if no place is writable."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def read(identity: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            content = (folder / _file_name(identity)).read_bytes()
            # Damaged machine code would crash the process, or worse, not crash it.
            if content[:_DIGEST_BYTES] == _checksum(identity, code := content[_DIGEST_BYTES:]):
                return code
    return None


def write(identity: str, code: bytes) -> None:
    if folder := cache_folder():
        with suppress(OSError):
            write_atomically(folder / _file_name(identity), _checksum(identity, code) + code)


def _folders() -> list[Path]:
    if chosen := os.environ.get("FEWBITS_CACHE_DIR"):
        return [Path(chosen)]
    if numba_folder := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(numba_folder, "fewbits")]
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    beside_the_code = _PACKAGE / "__pycache__" / "kernels"
    return [beside_the_code, user / "fewbits"] if user.is_absolute() else [beside_the_code]


def _file_name(identity: str) -> str:
    return hashlib.sha256(_context() + identity.encode()).hexdigest()[:32] + ".kernel"


def _checksum(identity: str, code: bytes) -> bytes:
    return hashlib.sha256(identity.encode() + code).digest()


@cache
def _context() -> bytes:
    """A hash of all else that machine code depends on: the sources, LLVM and the processor."""
    digest = hashlib.sha256(repr((llvmlite.__version__, processor())).encode())
    for folder in ("_kernels/arithmetic", "_kernels/cpu", "_formats"):
        for source in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()

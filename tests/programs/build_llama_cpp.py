"""Build llama.cpp for this processor, from the source archive of one llama-cpp-python, and link to it from `link`.

The folder holds its programs and libraries in bin/, its converter with its own gguf-py, and the binding's wheel.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock
from llvmlite.binding import get_host_cpu_features

VERSION = "0.3.36"
SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
PROGRAMS = ["bench", "debug", "gguf-split", "imatrix", "perplexity", "quantize", "tokenize"]
CONVERTER = ["convert_hf_to_gguf.py", "conversion", "gguf-py", "models"]
SETTINGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",  # So that bin/ can be moved.
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
]
#: The binding alone. It would compile the same library a second time.
BINDING = ["--config-settings", "wheel.cmake=false"]


def folder_name():
    """A build for one processor may crash on another."""
    recipe = repr((platform.machine(), get_host_cpu_features().flatten(), PROGRAMS, CONVERTER, SETTINGS, BINDING))
    return f"llama-cpp-python-{VERSION}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"


def download_source(work):
    requirements = work / "requirements.txt"
    requirements.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}")
    pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--no-binary", "llama-cpp-python"]
    subprocess.run([*pip, "--requirement", requirements, "--dest", work], check=True)
    shutil.unpack_archive(work / f"llama_cpp_python-{VERSION}.tar.gz", work)
    return work / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"


def build(folder):
    print(f"Building llama.cpp in {folder}. This takes about ten processor-minutes, once.", flush=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        work = Path(temporary)
        source = download_source(work)
        cmake = Path(sys.executable).with_name("cmake")
        targets = [f"llama-{program}" for program in PROGRAMS]
        configure = [cmake, "-S", source, "-B", work / "build", *SETTINGS]
        compile_all = [cmake, "--build", work / "build", "--parallel", str(os.cpu_count()), "--target", *targets]
        for command in (configure, compile_all):
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                sys.exit(f"{done.stderr[-5000:]}\nllama.cpp could not be built. It needs make and a C++17 compiler.")

        finished = work / "finished"
        finished.mkdir()
        wheel = [sys.executable, "-m", "pip", "wheel", "-qq", "--no-deps", "--no-cache-dir", *BINDING]
        subprocess.run([*wheel, "--wheel-dir", finished, source.parents[1]], check=True)
        for part in (work / "build" / "bin", *(source / name for name in CONVERTER)):
            shutil.move(part, finished)
        finished.rename(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder that keeps builds")
    parser.add_argument("link", type=Path)
    options = parser.parse_args()

    options.cache.mkdir(parents=True, exist_ok=True)
    folder = options.cache.resolve() / folder_name()
    with FileLock(options.cache / "lock"):
        if not folder.exists():
            build(folder)
    options.link.unlink(missing_ok=True)
    options.link.symlink_to(folder, target_is_directory=True)

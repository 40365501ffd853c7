"""Install llama-cpp-python into this Python, on the library that build_llama_cpp.py built."""

import argparse
import subprocess
import sys
import sysconfig
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    build = parser.parse_args().build.resolve()

    library = Path(sysconfig.get_path("platlib"), "llama_cpp", "lib")
    if library.resolve() != build / "bin":
        (wheel,) = build.glob("*.whl")
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--disable-pip-version-check"]
        subprocess.run([*pip, "--force-reinstall", "--no-deps", wheel], check=True)
        subprocess.run([*pip, wheel], check=True)
        library.unlink(missing_ok=True)
        library.symlink_to(build / "bin", target_is_directory=True)

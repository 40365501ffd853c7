"""Checking an export with mlx-lm's own loader. Importing that changes a process's limits, so a child does it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fewbits._file_names import CONFIG
from fewbits._targets.contents import VerificationError
from fewbits._targets.layout import Loading
from fewbits._targets.mlx import trial_load
from fewbits._targets.shards import Shards, json_bytes

_NOT_INSTALLED = Loading(False, "mlx-lm is not installed")
_LONGEST_CAUSE = 200


def is_installed() -> bool:
    return find_spec("mlx_lm") is not None


def check_outline(shards: Shards, config: Mapping[str, Any], label: str) -> None:
    """Load files that have their headers and sizes, and holes for their tensors. A lazy load reads no further."""
    if is_installed():
        with tempfile.TemporaryDirectory() as folder:
            shards.begin(Path(folder))
            _load(Path(folder), config, label)


def check_files(stage: Path, config: Mapping[str, Any], label: str) -> Loading:
    """The files are linked into another folder, so that their own has no config until it is complete."""
    if not is_installed():
        return _NOT_INSTALLED
    with tempfile.TemporaryDirectory() as folder:
        for file in stage.glob("model*.safetensors"):
            Path(folder, file.name).symlink_to(file.absolute())
        return _load(Path(folder), config, label)


def try_in_child(folder: Path) -> trial_load.Outcome:
    # With -P, no module beside the script can stand in for one of mlx-lm's.
    command = [sys.executable, "-P", trial_load.__file__, str(folder)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return trial_load.Outcome("", "unusable", f"it stopped with the status {done.returncode}. {last_line}")
    return trial_load.Outcome(*json.loads(done.stdout.splitlines()[-1]))


def _load(folder: Path, config: Mapping[str, Any], label: str) -> Loading:
    (folder / CONFIG).write_bytes(json_bytes(config))
    version, verdict, cause = try_in_child(folder)
    cause = " ".join(cause.split())[:_LONGEST_CAUSE].removesuffix(".")
    if verdict == "unusable":
        return Loading(False, f"mlx-lm is installed, but does not run here: {cause}")
    if verdict == "unknown family":
        raise VerificationError(f"mlx-lm {version} has no {config['model_type']}, which is the family of {label}")
    if verdict == "refused":
        raise VerificationError(f"mlx-lm {version} does not load this export of {label}: {cause}")
    return Loading(True, f"mlx-lm {version} finds every tensor where it expects it")

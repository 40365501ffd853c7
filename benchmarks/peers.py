"""The peers that run in processes of their own: an older fewbits, and llm-compressor."""

import compileall
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from figures import ROOT
from timing import Finished, run

#: The revision that the page's times are compared with.
OLDER = "f69395e"
SAMPLES = 16
LENGTH = 512


def current_sources() -> Path:
    return _with_bytecode(ROOT / "src")


def sources_of(revision: str, folder: Path) -> Path:
    """Return the `src` folder of a checkout, or of a git revision, which is unpacked into `folder`."""
    if (Path(revision) / "src" / "fewbits").is_dir():
        return _with_bytecode(Path(revision).resolve() / "src")
    archive = subprocess.run(["git", "-C", ROOT, "archive", revision, "src"], capture_output=True)
    if archive.returncode:
        sys.exit(f"{revision} is neither a checkout of fewbits nor a git revision")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return _with_bytecode(folder / "src")


def _with_bytecode(sources: Path) -> Path:
    """Compile them, as pip does for an installed package."""
    compileall.compile_dir(sources, quiet=1)
    return sources


def run_llm_compressor(python: str, script: str, model: str, text: str, *arguments: object) -> Finished:
    """Run one of the llm_compressor scripts on the very tokens that fewbits takes from this text."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        rows.write_text(json.dumps(_calibration_tokens(model, text)))
        return run(python, Path(__file__).with_name(script), model, rows, *arguments)


def _calibration_tokens(model: str, text: str) -> list[list[int]]:
    from transformers import AutoConfig, AutoTokenizer

    from fewbits._engines.samples import TokenLimits, samples_of
    from fewbits._engines.transformers.tokenizer import FolderTokenizer
    from fewbits._text.sources import read_text
    from fewbits._text.tokenizing import Packer

    packer = Packer(FolderTokenizer(AutoTokenizer.from_pretrained(model)))
    limits = TokenLimits(AutoConfig.from_pretrained(model).vocab_size)
    return samples_of(read_text(text, SAMPLES, LENGTH), packer, limits, spread=True).tokens.tolist()

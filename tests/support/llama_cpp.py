"""Running llama.cpp's programs on a GGUF, and reading one with gguf-py."""

import json
import subprocess
import sys

import gguf
import numpy as np
import torch

from tests.support import LLAMA_CPP, ROOT
from tests.support.families import save_family

PROMPT = "The object is called when an attribute of the class is assigned to a name in the body of a function, and the "


def llama(program, *arguments):
    command = [LLAMA_CPP / "bin" / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def logits_in_llama_cpp(path):
    """Of the last token, with the tokens that it made of the prompt."""
    folder = path.with_suffix(".logits")
    llama("llama-debug", "-m", path, "-p", PROMPT * 3, "-t", 1, "--save-logits", "--logits-output-dir", folder)
    logits, tokens = (folder / f"llamacpp-{path.stem}{end}.bin" for end in ("", "-tokens"))
    return torch.from_numpy(np.fromfile(logits, np.float32)), torch.from_numpy(np.fromfile(tokens, np.int32))[
        None
    ].long()


def gap(first, second):
    return ((first - second).norm() / second.norm()).item()


def fields_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def types_of(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def ids_in_llama_cpp(path, text, *options):
    (prompt := path.with_suffix(".txt")).write_bytes(text.encode())
    options = "--ids", "--no-escape", "--log-disable", *options
    return json.loads(llama("llama-tokenize", "-m", path, "-f", prompt, *options))


def _loaded(path):
    command = [sys.executable, ROOT / "tests" / "programs" / "load_in_llama_cpp.py", LLAMA_CPP / "bin", path]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def load_log(path):
    """What llama.cpp says as it loads the file."""
    return _loaded(path).stderr


def stops_at(path):
    """The tokens that end generation in llama.cpp."""
    return set(json.loads(_loaded(path).stdout))


def imatrix_of(path, text):
    imatrix = path.with_suffix(".imatrix.gguf")
    llama("llama-imatrix", "-m", path, "-f", text, "-c", 128, "--chunks", 4, "-t", 1, "--no-ppl", "-o", imatrix)
    return imatrix


def wide_model(folder, name, **settings):
    """Its rows are whole super-blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}
    return save_family(folder, name, torch.bfloat16, **sizes | settings)

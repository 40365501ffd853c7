"""Checking an export with transformers' own loader. It loads onto the meta device, so no weight is held."""

import io
import re
from collections.abc import Mapping
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.contents import VerificationError
from fewbits._checkpoints.target import Loading
from fewbits._words import cause_of, first_few

_NEEDED = ("torch", "transformers", "accelerate", "compressed_tensors")
_FAULTS = {"missing_keys": "misses", "mismatched_keys": "finds the wrong shape for", "unexpected_keys": "ignores"}


#: Each tensor's shape and dtype.
Outlines = Mapping[str, tuple[tuple[int, ...], str]]


def check_loading(source: Checkpoint, export: Path | Outlines, config: Mapping[str, Any]) -> Loading:
    """`export` is the written folder, or what it is going to hold. `config` is the one that it will get."""
    if "model_type" not in config:
        return Loading(False, "the source has no config.json that names its family")
    if absent := next((package for package in _NEEDED if not find_spec(package)), None):
        return Loading(False, f"{absent} is not installed; it comes with fewbits' [torch] extra")
    exported, cause = dict[str, set[str]](), None
    try:
        exported = _faults(export, config)
    except Exception as error:  # transformers has no one class of error.
        cause = cause_of(error).partition(". ")[0]
    if cause or any(exported.values()):
        try:
            original = _faults({t.name: (t.shape, t.dtype) for t in source.tensors}, source.config)
        except Exception as error:
            return Loading(False, f"transformers cannot load the source either: {cause_of(error)}")
        for kind, verb in _FAULTS.items():
            if not cause and (new := sorted(exported[kind] - original[kind])):
                cause = f"it {verb} {first_few(new, 2)}"
        if cause:
            raise VerificationError(f"transformers loads {source.label}, but not once it is quantized: {cause}")
        if lacking := sorted(original["missing_keys"] | original["mismatched_keys"]):
            return Loading(False, f"the source itself lacks {first_few(lacking, 2)}, or has the wrong shape there")
    import transformers

    return Loading(True, f"transformers {transformers.__version__} finds every tensor where it expects it")


def _faults(model: Path | Outlines, config: Mapping[str, Any]) -> dict[str, set[str]]:
    """For each kind of fault, the modules that have it. A quantized module's tensors have other names than before."""
    import torch
    from transformers import GenerationConfig

    from fewbits._architectures import meta_model

    folder, options = None, dict[str, Any](device_map="meta", use_kernels=False, ignore_mismatched_sizes=True)
    if isinstance(model, Path):
        # Without a file of its own, this would be read from config.json, which is written last.
        folder, options["generation_config"] = model, GenerationConfig()  # type: ignore[no-untyped-call]
    else:
        options["state_dict"] = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype) in model.items()
        }

    # compressed-tensors draws progress bars of its own.
    with meta_model.quietly(), redirect_stderr(io.StringIO()):
        parsed = meta_model.parsed_config(config)
        _, report = meta_model.model_class(parsed).from_pretrained(
            folder, config=parsed, output_loading_info=True, local_files_only=True, **options
        )
    names = {kind: [key if isinstance(key, str) else key[0] for key in report[kind]] for kind in _FAULTS}
    # It has no use for the scales of merged experts' inputs, which it leaves unrounded. The summary says so.
    names["unexpected_keys"] = [n for n in names["unexpected_keys"] if not re.search(r"experts\..*input_scale$", n)]
    return {kind: {_module_of(name) for name in keys} for kind, keys in names.items()}


def _module_of(name: str) -> str:
    module, experts, _ = name.partition(".experts.")
    return module + experts.rstrip(".") if experts else name.rpartition(".")[0] or name

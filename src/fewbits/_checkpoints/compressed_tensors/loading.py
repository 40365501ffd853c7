"""Checking an export with transformers' own loader. It loads onto the meta device, so no weight is held."""

import io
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


def check_loading(source: Checkpoint, folder: Path, config: Mapping[str, Any]) -> Loading:
    """`config` is the one that the folder is about to get."""
    if "model_type" not in config:
        return Loading(False, "the source has no config.json that names its family")
    if absent := next((package for package in _NEEDED if not find_spec(package)), None):
        return Loading(False, f"{absent} is not installed; it comes with fewbits' [torch] extra")
    try:
        original = _faults_in_source(source)
    except Exception as error:  # transformers has no one class of error.
        return Loading(False, f"transformers cannot load the source either: {cause_of(error)}")
    try:
        exported = _faults(folder, config)
    except Exception as error:
        cause = cause_of(error)
        raise VerificationError(
            f"transformers loads the source, but not the export ({cause}); nothing was written"
        ) from error
    for kind, verb in _FAULTS.items():
        if new := sorted(exported[kind] - original[kind]):
            raise VerificationError(f"transformers {verb} {first_few(new, 2)} in the export; nothing was written")
    if lacking := sorted(original["missing_keys"] | original["mismatched_keys"]):
        return Loading(False, f"the source itself lacks {first_few(lacking, 2)}, or has the wrong shape there")

    import transformers

    return Loading(True, f"transformers {transformers.__version__} finds every tensor where it expects it")


def _faults_in_source(source: Checkpoint) -> dict[str, set[str]]:
    import torch

    outlines = {t.name: torch.empty(t.shape, dtype=getattr(torch, t.dtype), device="meta") for t in source.tensors}
    return _faults(None, source.config, state_dict=outlines)


def _faults(folder: Path | None, config: Mapping[str, Any], **options: Any) -> dict[str, set[str]]:
    """For each kind of fault, the modules that have it. A quantized module's tensors have other names than before."""
    from fewbits._architectures import meta_model

    # compressed-tensors draws progress bars of its own.
    with meta_model.quietly(), redirect_stderr(io.StringIO()):
        parsed = meta_model.parsed_config(config)
        options |= {"device_map": "meta", "use_kernels": False, "ignore_mismatched_sizes": True}
        _, report = meta_model.model_class(parsed).from_pretrained(
            folder, config=parsed, output_loading_info=True, local_files_only=True, **options
        )
    names = {kind: [key if isinstance(key, str) else key[0] for key in report[kind]] for kind in _FAULTS}
    return {kind: {_module_of(name) for name in keys} for kind, keys in names.items()}


def _module_of(name: str) -> str:
    module, experts, _ = name.partition(".experts.")
    return module + experts.rstrip(".") if experts else name.rpartition(".")[0] or name

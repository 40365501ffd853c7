"""Checking an export with transformers' own loader. It loads onto the meta device, so no weight is held."""

import io
import re
from collections.abc import Mapping
from contextlib import redirect_stderr
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fewbits._architectures import experts_module_of
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.model_folder import check_loaded_whole
from fewbits._targets.contents import VerificationError
from fewbits._targets.layout import Loading
from fewbits._words import cause_of, first_few

_NEEDED = ("torch", "transformers", "accelerate", "compressed_tensors")
_OLDEST_TO_TRUST = {"transformers": (5, 27), "compressed-tensors": (0, 20)}
_FAULTS = {"missing_keys": "misses", "mismatched_keys": "finds the wrong shape for", "unexpected_keys": "ignores"}
#: transformers has no use for these where it rounds nothing: in merged experts, in draft layers, in layers that read
#: another's cache, and in a model that it dequantizes. Where it does want one, it reports it as missing.
_RUNTIME_SCALE = re.compile(r"\.(input_(global_)?|[kv]_)scale$")

#: Each tensor's shape and dtype.
Outlines = Mapping[str, tuple[tuple[int, ...], str]]


def check_loading(source: Checkpoint, export: Path | Outlines, config: Mapping[str, Any]) -> Loading:
    """`export` is the written folder, or what it is going to hold. `config` is the one that it will get."""
    if "model_type" not in config:
        return Loading(False, "the source has no config.json that names its family")
    if absent := next((package for package in _NEEDED if not find_spec(package)), None):
        return Loading(False, f"{absent} is not installed; it comes with fewbits' [torch] extra")
    exported: dict[str, set[str]] = {}
    cause = None
    try:
        exported = _faults(export, config)
    except Exception as error:  # transformers has no one class of error.
        cause = cause_of(error).partition(". ")[0]
    if cause or any(exported.values()):
        try:
            original = _faults_of_source(source)
        except Exception as error:
            return Loading(False, f"transformers cannot load the source either: {cause_of(error)}")
        for kind, verb in _FAULTS.items():
            if not cause and (new := sorted(_modules_of(exported[kind]) - _modules_of(original[kind]))):
                cause = f"it {verb} {first_few(new, 2)}"
        if cause and (older := _older_loader()):
            check_loaded_whole(source, _lacking(original))
            return Loading(False, f"{older} is installed, which cannot check it")
        if cause:
            raise VerificationError(f"transformers loads {source.label}, but not once it is quantized: {cause}")
        if lacking := _lacking(original):
            check_loaded_whole(source, lacking)
            return Loading(False, f"the source itself lacks {first_few(lacking, 2)}, or has the wrong shape there")
    import transformers

    return Loading(True, f"transformers {transformers.__version__} finds every tensor where it expects it")


def check_refusal(source: Checkpoint, export: Outlines, config: Mapping[str, Any]) -> None:
    """Raise if transformers takes an export that it is meant to fail on, or finds that the source is not whole."""
    if not all(map(find_spec, _NEEDED)):
        return
    try:
        original = _faults_of_source(source)
    except Exception:  # transformers has no one class of error.
        return
    check_loaded_whole(source, _lacking(original))
    try:
        _faults(export, config)
    except Exception:
        return
    raise VerificationError(
        "this version of transformers would misread the experts without an error; "
        "keep them with --exclude '*.experts.*'"
    )


def _older_loader() -> str | None:
    """Such a release fails on sound exports, on the meta device above all. It comes with vLLM or SGLang."""
    for package, oldest in _OLDEST_TO_TRUST.items():
        installed = version(package)
        if tuple(map(int, re.findall(r"\d+", installed)[:2])) < oldest:
            return f"{package} {installed}"
    return None


def _faults_of_source(source: Checkpoint) -> dict[str, set[str]]:
    return _faults({tensor.name: (tensor.shape, tensor.dtype) for tensor in source.tensors}, source.config)


def _lacking(faults: Mapping[str, set[str]]) -> list[str]:
    return sorted(faults["missing_keys"] | faults["mismatched_keys"])


def _faults(model: Path | Outlines, config: Mapping[str, Any]) -> dict[str, set[str]]:
    """For each kind of fault, the tensors that have it."""
    import torch
    from transformers import GenerationConfig

    from fewbits._architectures import meta_model

    folder = None
    options: dict[str, Any] = {"device_map": "meta", "use_kernels": False, "ignore_mismatched_sizes": True}
    if isinstance(model, Path):
        # Without a file of its own, this would be read from config.json, which is written last.
        options["generation_config"] = GenerationConfig()  # type: ignore[no-untyped-call]
        folder = model
    else:
        options["state_dict"] = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype) in model.items()
        }

    # compressed-tensors draws progress bars of its own.
    with meta_model.quietly(), redirect_stderr(io.StringIO()):
        parsed = meta_model.parsed_config(config)
        built, report = meta_model.model_class(parsed).from_pretrained(
            folder, config=parsed, output_loading_info=True, local_files_only=True, **options
        )
    names = {kind: [key if isinstance(key, str) else key[0] for key in report[kind]] for kind in _FAULTS}
    names["unexpected_keys"] = [name for name in names["unexpected_keys"] if not _RUNTIME_SCALE.search(name)]
    # transformers computes a table of sines that is not stored.
    computed = {f"{name}.weight" for name, module in built.named_modules() if "Sinusoidal" in type(module).__name__}
    names["missing_keys"] = [name for name in names["missing_keys"] if name not in computed]
    return {kind: set(keys) for kind, keys in names.items()}


def _modules_of(names: set[str]) -> set[str]:
    """A quantized module's tensors have other names than before, so faults are compared by module."""
    return set(map(_module_of, names))


def _module_of(name: str) -> str:
    return experts_module_of(name) or name.rpartition(".")[0] or name

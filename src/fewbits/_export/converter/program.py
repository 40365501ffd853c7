"""The process that runs llama.cpp's converter. Its one argument is a `Job` with its paths, as JSON.

It imports nothing of fewbits, since the converter brings its own gguf package.
"""

import importlib
import json
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

_NEMOTRON_LAYERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-"}
#: transformers 5 saves these towers without the module `vision_model`, by which the converter knows their tensors.
_FLATTENED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_FLATTENED_NAME = re.compile(r"\bvision_tower\.(?!vision_model\.)")


def main(job: dict[str, Any]) -> None:
    # Ctrl-C reaches the parent too, which decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # On Windows, loading a library may look at stdin, and then waits for as long as a thread reads that.
    from_parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=(from_parent,), daemon=True).start()
    view = Path(job["view"])

    with _step("start", job):
        # It looks for its own vocabularies under the first entry.
        sys.path[:0] = [job["checkout"], os.path.join(job["checkout"], "gguf-py")]
        converter = importlib.import_module("convert_hf_to_gguf")
        _forbid_model_code()
        _keep_nemotron_dense(converter.ModelBase)

    with _step("architecture", job):
        settings = converter.ModelBase.load_hparams(view, False)
        if job["model"]:
            model_class = _class_for(converter, settings, converter.ModelType.TEXT)

    # The small file comes first, so that its failure costs no long work.
    if job["projector"]:
        with _step("projector", job):
            _write_projector(converter, settings, job)

    if job["model"]:
        flags = ["--sentence-transformers-dense-modules"]
        if job["is_trial"]:
            flags.append("--vocab-only")
        if model_class.supports_mtp_export and not job["has_draft"]:
            flags.append("--no-mtp")
        with _step("model", job):
            _convert(converter, job, job["model"], flags)


def _write_projector(converter: Any, settings: dict[str, Any], job: dict[str, Any]) -> None:
    try:
        projector_class = _class_for(converter, settings, converter.ModelType.MMPROJ)
    except NotImplementedError:
        return
    if (settings.get("vision_config") or {}).get("model_type") in _FLATTENED_TOWERS:
        _restore_tower_names(projector_class)
    _convert(converter, job, job["projector"], ["--mmproj"])
    path = Path(job["output"], job["projector"])
    if not converter.gguf.GGUFReader(path).tensors:  # The config states a tower that was not saved.
        path.unlink()


def _class_for(converter: Any, settings: dict[str, Any], model_type: Any) -> Any:
    architecture = converter.get_model_architecture(settings, model_type)
    try:
        return converter.get_model_class(architecture, mmproj=model_type == converter.ModelType.MMPROJ)
    except NotImplementedError:
        raise NotImplementedError(f"it does not know {architecture}") from None


def _convert(converter: Any, job: dict[str, Any], name: str, flags: list[str]) -> None:
    path = os.path.join(job["output"], name)
    sys.argv = [converter.__file__, job["view"], "--outtype", job["float_type"], "--outfile", path, *flags]
    converter.main()


def _forbid_model_code() -> None:
    """The view names no code. Should transformers find some anyway, this is where it would fetch or copy it."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise PermissionError("it needs the model's own code, which fewbits never runs")

    vars(importlib.import_module("transformers.dynamic_module_utils"))["get_cached_module_file"] = refuse


def _keep_nemotron_dense(base_class: Any) -> None:
    """transformers 5 gives every Nemotron-H settings for experts, by which the converter tells one that has them."""
    through_transformers = base_class.load_hparams

    def load_settings(folder: Path, is_mistral_format: bool) -> Any:
        settings = through_transformers(folder, is_mistral_format)
        layers = settings.get("layers_block_type")
        if settings.get("model_type") == "nemotron_h" and isinstance(layers, list) and "moe" not in layers:
            settings["hybrid_override_pattern"] = "".join(_NEMOTRON_LAYERS[kind] for kind in layers)
            for key in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
                settings.pop(key, None)
        return settings

    base_class.load_hparams = staticmethod(load_settings)


def _restore_tower_names(projector_class: Any) -> None:
    filter_tensors = projector_class.filter_tensors

    def rename_and_filter(item: tuple[str, Any]) -> Any:
        name, load = item
        return filter_tensors((_FLATTENED_NAME.sub("vision_tower.vision_model.", name), load))

    projector_class.filter_tensors = staticmethod(rename_and_filter)


@contextmanager
def _step(step: str, job: dict[str, Any]) -> Iterator[None]:
    """Tell the parent why this step failed, and end the process."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "set_vocab" for frame in frames):
            step = "tokenizer"
        module = error.name if isinstance(error, ModuleNotFoundError) else None
        if job["is_trial"] and step == "model" and module is None:  # It may only have missed the weights.
            Path(job["output"], job["model"]).unlink(missing_ok=True)
            sys.exit(0)
        failure = {
            "step": step,
            "cause": _cause_of(error, frames[-1]),
            "module": module and module.partition(".")[0],
            "errno": getattr(error, "errno", None),
        }
        Path(job["failure"]).write_text(json.dumps(failure), encoding="utf-8")
        sys.exit(1)


def _cause_of(error: Exception, frame: traceback.FrameSummary) -> str:
    if isinstance(error, KeyError):
        return f"it found no {error}"
    # Many of its checks are bare assertions.
    return str(error) or f"{type(error).__name__} at `{frame.line}`"


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

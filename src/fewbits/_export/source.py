"""Opening the model that is to be exported."""

from functools import partial
from typing import Any

from fewbits._checkpoints import Checkpoint, open_source
from fewbits._checkpoints.files.hub import is_hub_id
from fewbits._engines.llama_cpp.opening import check_gguf_engine
from fewbits._engines.transformers.opening import runnable_config
from fewbits._export.context import check_context_suits_config
from fewbits._export.conversion import check_before_download, check_can_convert, needs_converter
from fewbits._export.options import ExportOptions
from fewbits._targets.opening import check_takes_gguf


def open_for_export(source: Any, options: ExportOptions) -> Checkpoint:
    """Refuse what a hub model's name, config or side files show, before its weights are downloaded."""
    if isinstance(source, str) and _is_gguf_on_hub(source):
        _check_gguf_source(source, options)
    return open_source(
        source,
        whole_model=True,
        check_outline=partial(_check_config, options=options),
        check_download=partial(_check_download, options=options),
    )


def _is_gguf_on_hub(source: str) -> bool:
    name = source.partition("@")[0]
    return name.endswith(".gguf") and name.count("/") > 1 and is_hub_id(source)


def _check_config(outline: Checkpoint, options: ExportOptions) -> None:
    if needs_converter(outline, options):
        check_can_convert(outline, options)
        return
    options.kind.check_config(outline)
    if options.context is not None:
        check_context_suits_config(outline, options.context)
    if options.runs_model:
        runnable_config(outline)


def _check_download(outline: Checkpoint, weight_bytes: int, options: ExportOptions) -> None:
    if outline.gguf is None:
        check_before_download(outline, weight_bytes, options)
    else:
        _check_gguf_source(outline.label, options)


def _check_gguf_source(label: str, options: ExportOptions) -> None:
    check_takes_gguf(options.kind, label)
    if options.runs_model:
        check_gguf_engine(calibrates=options.text is not None)

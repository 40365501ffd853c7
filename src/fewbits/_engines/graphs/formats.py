"""Opening a graph model with the runtime of its format."""

import os
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from fewbits._checkpoints import open_source
from fewbits._engines.graphs.graph import Graph
from fewbits._words import cause_of


class _Format(NamedTuple):
    module: str
    graph_class: str
    extra: str


_FORMATS = {
    ".onnx": _Format("onnx_graph", "OnnxGraph", "onnx"),
    ".tflite": _Format("tflite_graph", "TfliteGraph", "tflite"),
    ".circle": _Format("circle_graph", "CircleGraph", "circle"),
}


def suffix_of(side: object) -> str | None:
    """Return the suffix of a path that names a graph model, and otherwise None."""
    if not isinstance(side, str | os.PathLike):
        return None
    # A hub id may end with a revision.
    suffix = Path(side).suffix.lower().partition("@")[0]
    return suffix if suffix in _FORMATS else None


def open_graph(source: str | os.PathLike[str]) -> Graph:
    label = os.fspath(source)
    path = Path(os.path.expanduser(label))
    suffix = suffix_of(source) or ""
    kind = _FORMATS[suffix]
    try:
        module = import_module(f"fewbits._engines.graphs.{kind.module}")
    except ImportError as error:
        raise missing_extra(f"running {label}", kind.extra, error) from None
    if suffix == ".onnx" and not path.is_file():
        # It may be on the hub, or a folder that holds one.
        path = open_source(source).files[0]
    graph: Graph = getattr(module, kind.graph_class)(path, label)
    return graph


def missing_extra(work: str, extra: str, error: ImportError) -> ImportError:
    return ImportError(f"{work} needs the extra {extra} ({cause_of(error)}): pip install 'fewbits[{extra}]'")

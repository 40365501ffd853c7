"""From a checkpoint to the model that a target writes. Whatever no choice of schemes could mend is refused here."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fewbits._architectures.inspection import inspected
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.model_folder import check_no_missing_projections, check_whole_model
from fewbits._checkpoints.local_paths import settings_without_paths
from fewbits._checkpoints.model_files import check_links
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._targets.model import TargetModel
from fewbits._targets.target import Output, Target

_COPIED_CODES = (
    "The source is already quantized. Tensors of the wanted type were copied. The others were decoded and quantized "
    "again, so the two errors add up: use the original model if there is one."
)


def check_exportable(checkpoint: Checkpoint) -> None:
    """Refuse what no target would take. This parses every side file, so it is done once for all targets."""
    check_whole_model(checkpoint)
    check_no_missing_projections(checkpoint)
    check_links(checkpoint)


def model_for(
    checkpoint: Checkpoint,
    kind: type[Target],
    output: Output,
    *,
    private: Iterable[str | os.PathLike[str]] = (),
    inspect: bool = True,
) -> TargetModel:
    """Keep local paths and the `private` files out of what will be written. Call `check_exportable` first.

    With `inspect`, a family that has no record is looked up in transformers, which imports torch.
    """
    if checkpoint.gguf is not None:
        check_takes_gguf(kind, checkpoint.label)

    source = replace(
        checkpoint,
        config=settings_without_paths(checkpoint.config),
        private_paths=tuple(Path(os.path.expanduser(name)).absolute() for name in private),
    )
    if source.is_quantized and source.gguf is not None:
        source = replace(source, notes=[*source.notes, _COPIED_CODES])
    else:
        source = as_unquantized(source)

    architecture = source.architecture
    if inspect:
        architecture = inspected(architecture, source.config, source)
    return kind.for_source(source, architecture).model(source, output)


def check_takes_gguf(kind: type[Target], label: str) -> None:
    if not kind.takes_gguf:
        raise ValueError(
            f"{label} is a GGUF, and {kind.runtimes} know neither its tensors' names nor its settings. "
            f"Give an output that ends in .gguf, or for {kind.name} the original model's folder."
        )

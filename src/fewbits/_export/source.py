"""Opening the model that is to be exported."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fewbits._checkpoints import Checkpoint, open_source
from fewbits._checkpoints.files.model_folder import check_no_missing_projections, check_whole_model
from fewbits._checkpoints.local_paths import settings_without_paths
from fewbits._checkpoints.model_files import check_links
from fewbits._engines.transformers.opening import runnable_config
from fewbits._targets.gguf.target import GgufTarget
from fewbits._targets.target import Target


def open_for_export(
    source: Any, kind: type[Target], private: Iterable[str | os.PathLike[str]], *, calibrates: bool
) -> Checkpoint:
    """Return a whole model with nothing private in its config or side files. `private` names the texts and imatrix."""
    check_outline = partial(_check_outline, kind=kind, calibrates=calibrates)
    checkpoint = open_source(source, whole_model=True, check_outline=check_outline)
    check_whole_model(checkpoint)
    check_no_missing_projections(checkpoint)
    check_links(checkpoint)
    return replace(
        checkpoint,
        config=settings_without_paths(checkpoint.config),
        private_paths=tuple(Path(os.path.expanduser(name)).absolute() for name in private),
    )


def _check_outline(outline: Checkpoint, kind: type[Target], calibrates: bool) -> None:
    """Refuse what the config alone shows, before a hub model's weights are downloaded."""
    if kind is GgufTarget:
        # The gguf package is slow to import.
        from fewbits._targets.gguf.sources import check_convertible

        check_convertible(outline)
    if calibrates:
        runnable_config(outline)

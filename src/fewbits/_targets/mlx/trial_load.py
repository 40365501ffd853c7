"""The program that loads a folder in mlx-lm, and prints what came of it. It imports nothing of fewbits."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Outcome(NamedTuple):
    version: str
    verdict: Literal["loads", "refused", "unknown family", "unusable"]
    cause: str = ""


def try_folder(folder: Path) -> Outcome:
    """Load it strictly, and lazily, so that no weight is read."""
    try:
        from mlx_lm import __version__ as version
        from mlx_lm.utils import _get_classes, load_config, load_model
    except Exception as error:  # A missing backend, or limits that it may not set.
        return Outcome("", "unusable", str(error))

    try:
        model_class, arguments_class = _get_classes(load_config(folder))
    except ValueError:
        return Outcome(version, "unknown family")
    try:
        classes = _watched(model_class), arguments_class
        load_model(folder, lazy=True, strict=True, get_model_classes=lambda config: classes)
    except Exception as error:  # Each family raises its own.
        return Outcome(version, "refused", f"{type(error).__name__}: {error}")
    return Outcome(version, "loads")


def _watched(model_class: Any) -> Any:
    """Return the class with a `sanitize` that is checked."""
    if not hasattr(model_class, "sanitize"):
        return model_class

    def sanitize(model: Any, weights: Mapping[str, Any]) -> Any:
        stored = list(weights.values())
        sanitized = model_class.sanitize(model, weights)
        _check_scales_follow(sanitized, {id(array) for array in stored})
        return sanitized

    return type(model_class.__name__, (model_class,), {"sanitize": sanitize})


def _check_scales_follow(sanitized: Mapping[str, Any], untouched: set[int]) -> None:
    """Codes that were reordered without their scales have the right shapes, so the loader would take them."""
    for name, scales in sanitized.items():
        weight = f"{name.removesuffix('.scales')}.weight"
        if name.endswith(".scales") and id(scales) in untouched and id(sanitized.get(weight)) not in untouched:
            raise ValueError(f"it moves the codes of {weight} without their scales; keep that weight with --exclude")


if __name__ == "__main__":
    print(f"\n{json.dumps(try_folder(Path(sys.argv[1])))}")

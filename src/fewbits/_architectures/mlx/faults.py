"""A setting with which mlx-lm would compute something else than transformers, and say nothing."""

import json
from typing import Any


class SettingError(ValueError):
    def __init__(self, key: str, cause: str, way_out: str | None = None, *, is_usual: bool = False) -> None:
        """`cause` is a clause about mlx-lm. `way_out` is the change to config.json that describes what it runs.

        A usual one comes with a family's releases. Refusing it would refuse them all, and people do run them in MLX.
        """
        super().__init__(cause)
        self.key = key
        self.cause = cause
        self.way_out = way_out
        self.is_usual = is_usual


def ignored(key: str, stated: Any, followed: Any) -> SettingError:
    cause = f"mlx-lm ignores that {key} is {json.dumps(stated)}"
    return SettingError(key, cause, f"set {key} to {json.dumps(followed)}")

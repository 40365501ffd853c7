"""One way in which two models differ, apart from the values of their tensors."""

import json
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from fewbits._report import Row
from fewbits._report.gaps import EXCLUDED, HARMLESS

_LONGEST_VALUE = 40
#: A GGUF holds its numbers as float32.
_FLOAT32_ROUNDING = 1e-6


class Difference(NamedTuple):
    name: str
    status: str
    #: A clause about the actual, such as "500000, not 10000".
    detail: str
    #: Other words by which `exclude` leaves it out.
    aliases: tuple[str, ...] = ()

    def entry(self, exclude: Collection[str]) -> Row:
        """Only a whole name excludes it: a glob for tensors, such as `*norm*`, must not hide a setting."""
        is_excluded = self.status != HARMLESS and any(name in exclude for name in (self.name, *self.aliases))
        return {"name": self.name, "status": EXCLUDED if is_excluded else self.status, "detail": self.detail}


def are_equal(reference: Any, actual: Any) -> bool:
    """Whether two values of a setting mean the same, however their numbers were stored."""
    if isinstance(reference, list | tuple) and isinstance(actual, list | tuple):
        return len(reference) == len(actual) and all(map(are_equal, reference, actual))
    if reference == actual:
        return True
    if isinstance(reference, float) or isinstance(actual, float):
        try:
            return math.isclose(reference, actual, rel_tol=_FLOAT32_ROUNDING)
        except (TypeError, OverflowError):
            return False
    return False


def contrast(reference: Any, actual: Any) -> str:
    """Say what the actual has in place of the reference's value. Of long lists, show the first entry that differs."""
    are_lists = isinstance(reference, list) and isinstance(actual, list) and len(reference) == len(actual)
    if are_lists and max(len(str(reference)), len(str(actual))) > _LONGEST_VALUE:
        for index, (expected, found) in enumerate(zip(reference, actual, strict=True)):
            if not are_equal(expected, found):
                return f"entry {index} is {contrast(expected, found)}"
    return f"{_shown(actual)}, not {_shown(reference)}"


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."

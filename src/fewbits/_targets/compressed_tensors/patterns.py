"""A few patterns that name just the modules of each group, for the `targets` of a quantization_config.

Loaders try every target on every module, so one target for each tensor makes loading quadratic. A pattern starts at the
list of layers, since what comes before that differs between transformers' classes, and between runtimes.
"""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

Group = TypeVar("Group", bound=Hashable)
#: A module's name in parts. None stands for any number.
Template = tuple[str | None, ...]

_ANY_PREFIX = r"re:(.*\.)?"


def patterns_for(groups: Mapping[str, Group | None]) -> dict[Group, list[str]]:
    """`groups` has every module that a pattern could be taken to mean. Those whose group is None match no pattern."""
    # A group is slow to hash, and a module has some fifteen endings, so a number stands for it.
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups.values()))}
    matching: dict[Template, set[int]] = {}
    for module, group in groups.items():
        number = numbers[group]
        for template in _templates(module):
            for start in range(len(template)):
                matching.setdefault(template[start:], set()).add(number)

    chosen: dict[Group, dict[Template, None]] = {}
    whole_names: dict[Group, list[str]] = {}
    for module, group in groups.items():
        if group is None:
            continue
        only_its_own = {numbers[group]}
        found = next((ending for ending in _endings(module) if matching[ending] == only_its_own), None)
        if found is None:  # Another module's name ends in this one's.
            whole_names.setdefault(group, []).append(module)
        chosen.setdefault(group, {}).update({found: None} if found else {})
    return {group: _merged(list(templates)) + whole_names.get(group, []) for group, templates in chosen.items()}


def _templates(module: str) -> list[Template]:
    """The name with all its numbers open, with only the layer's fixed, and as it is."""
    parts = module.split(".")
    numbers = [index for index, part in enumerate(parts) if part.isdecimal()]
    return [
        tuple(None if index in opened else part for index, part in enumerate(parts))
        for opened in (numbers, numbers[1:], ())
    ]


def _endings(module: str) -> Iterator[Template]:
    """From the most general to the most particular."""
    parts = module.split(".")
    first_number = next((index for index, part in enumerate(parts) if part.isdecimal()), len(parts))
    for template in _templates(module):
        yield from (template[start:] for start in range(max(first_number - 1, 0), -1, -1))


def _merged(templates: list[Template]) -> list[str]:
    """Templates that differ in one part become one pattern: first by the layer's number, then by the last part."""
    rows = [tuple(r"\d+" if part is None else re.escape(part) for part in template) for template in templates]
    for place_in in (
        lambda row: next((i for i, part in enumerate(row) if part.isdecimal()), 0),
        lambda row: len(row) - 1,
    ):
        options: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
        for row in rows:
            place = place_in(row)  # type: ignore[no-untyped-call]
            options.setdefault((row[:place], row[place + 1 :]), []).append(row[place])
        rows = [
            (*before, parts[0] if len(parts) == 1 else f"({'|'.join(parts)})", *after)
            for (before, after), parts in options.items()
        ]
    return [_ANY_PREFIX + r"\.".join(row) + "$" for row in rows]

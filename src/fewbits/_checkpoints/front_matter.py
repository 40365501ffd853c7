"""A card's YAML front matter, edited as a tree of nodes. Loading and dumping would turn `no` into `false`."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from fewbits._checkpoints.local_paths import hub_id_in, is_local_path, public_name, text_without_paths

#: Keys whose values are hub ids, or else paths.
_HUB_ID_KEYS = ("base_model", "datasets")
#: A data set's id may go on to name a subset, as allenai/c4/en does. Only a suffix shows a relative path.
_DATA_FILES = (".arrow", ".csv", ".json", ".jsonl", ".parquet", ".txt")
#: Examples of the model's input, which may be any text.
_TEXT_KEYS = ("widget",)


class FrontMatter:
    """Front matter that holds no local path. `paths` are those that it had."""

    def __init__(self, text: str = "") -> None:
        """Raise ValueError unless the text is a YAML mapping, or empty."""
        try:
            root = yaml.compose(text, yaml.SafeLoader) or _node({})
            if not isinstance(root, yaml.MappingNode):
                raise ValueError("it is not a mapping")
            self.paths: set[str] = set()
            self._entries = [(key, value) for key, value in root.value if self._make_public(key.value, value)]
            self.values: dict[str, Any] = yaml.safe_load(_text_of(self._entries))
        except (RecursionError, yaml.YAMLError) as error:
            raise ValueError(str(error)) from None

    def edited(self, dropped: tuple[str, ...], added: Mapping[str, str], tags: tuple[str, ...]) -> str:
        """Return the YAML without the `dropped` keys, and with the `added` ones and more `tags`."""
        entries = [(key, value) for key, value in self._entries if key.value not in (*dropped, "tags")]
        entries += [(_node(key), _node(value)) for key, value in added.items()]
        original = next((value for key, value in self._entries if key.value == "tags"), _node([]))
        merged = copy.copy(original) if isinstance(original, yaml.SequenceNode) else _node([])
        merged.value = [tag for tag in _items(original) if tag.value not in tags and not tag.tag.endswith(":null")]
        merged.value += map(_node, tags)
        return _text_of([*entries, (_node("tags"), merged)])

    def _make_public(self, key: object, value: yaml.Node) -> bool:
        """Take local paths out of the value, and return whether anything is left of it."""
        if key in _TEXT_KEYS:
            return True
        if key in _HUB_ID_KEYS:
            kept = [item for item in _items(value) if self._make_hub_id(key, item)]
            if not kept and _items(value):
                return False
            if isinstance(value, yaml.SequenceNode):
                value.value = kept
        for scalar in _scalars(value, set()):
            # peft writes tags such as "base_model:adapter:PATH".
            start, separator, rest = scalar.value.partition("base_model:adapter:")
            path = rest if separator else start
            if is_local_path(path, names_a_model=bool(separator)):
                self.paths.add(path)
                scalar.value = scalar.value.replace(path, public_name(path))
            scalar.value = text_without_paths(scalar.value)
        return True

    def _make_hub_id(self, key: object, item: yaml.Node) -> bool:
        """Replace a local path by its hub id. Return False for a path that stands for none."""
        if not isinstance(item, yaml.ScalarNode):
            return True
        if not is_local_path(item.value, names_a_model=key == "base_model" or item.value.endswith(_DATA_FILES)):
            return True
        self.paths.add(item.value)
        hub_id = hub_id_in(item.value)
        item.value = hub_id or public_name(item.value)
        return hub_id is not None


def _node(value: object) -> yaml.Node:
    node: yaml.Node = yaml.representer.SafeRepresenter(default_flow_style=False).represent_data(value)
    return node


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _scalars(node: yaml.Node, seen: set[yaml.Node]) -> Iterator[yaml.ScalarNode]:
    """Yield each scalar once, however many aliases lead to it."""
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, yaml.ScalarNode):
        yield node
        return
    for child in node.value:
        yield from _scalars(child[1] if isinstance(node, yaml.MappingNode) else child, seen)


def _text_of(entries: list[tuple[yaml.Node, yaml.Node]]) -> str:
    root = _node({})
    root.value = entries
    text: str = yaml.serialize(root, Dumper=yaml.SafeDumper, allow_unicode=True, width=sys.maxsize)
    return text

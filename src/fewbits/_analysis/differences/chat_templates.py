"""Comparing chat templates."""

import re
from collections.abc import Iterator, Mapping

import jinja2

from fewbits._analysis.differences.difference import Difference, contrast
from fewbits._analysis.differences.tokenization import TOKENIZER, Tokenization
from fewbits._report.gaps import DIFFERS

CHAT_TEMPLATE = "chat_template"


def template_differences(reference: Mapping[str, str], actual: Mapping[str, str]) -> Iterator[Difference]:
    """Each side has its templates by name."""
    expected, found = (_by_key(templates) for templates in (reference, actual))
    for name in dict.fromkeys([*expected, *found]):
        which = "" if name == "default" else f" for {name}"
        if name not in found:
            yield Difference(CHAT_TEMPLATE, DIFFERS, f"the actual has none{which}")
        elif name not in expected:
            yield Difference(CHAT_TEMPLATE, DIFFERS, f"only the actual has one{which}")
        elif not _are_the_same(expected[name], found[name]):
            yield Difference(CHAT_TEMPLATE, DIFFERS, f"the actual has another{which}")


def variable_differences(reference: Tokenization, actual: Tokenization, template: str) -> Iterator[Difference]:
    """Those in the tokens that a template takes from its tokenizer."""
    for kind in ("bos", "eos"):
        expected, found = reference.named.get(kind), actual.named.get(kind)
        if f"{kind}_token" in template and expected is not None and expected != found:
            detail = f"the chat template gets the id {contrast(expected, found)}"
            yield Difference(f"{kind}_token_id", DIFFERS, detail, (TOKENIZER, CHAT_TEMPLATE))


def _by_key(templates: Mapping[str, str]) -> dict[str, str]:
    """A GGUF's keys hold only letters and digits of a name."""
    return {re.sub("[^a-zA-Z0-9]", "_", name): text for name, text in templates.items()}


def _are_the_same(first: str, second: str) -> bool:
    """Line endings and the spaces inside tags do not count."""
    if first == second:
        return True
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    try:
        one, other = (
            [(kind, text) for _, kind, text in environment.lex(template) if kind != "whitespace"]
            for template in (first, second)
        )
    except jinja2.TemplateError:
        return False
    return one == other

"""Numbers and names as people should read them."""

import numbers
import re
from collections.abc import Iterable, Sequence


def bytes_in(size: object, what: str) -> int:
    """From a number of bytes, or words such as "4.5GB" and "700MiB"."""
    from fractions import Fraction

    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"the {what} is a number of bytes, or a string such as '4.5GB', not {type(size).__name__}")
    match = re.fullmatch(
        r"(\d{1,20}\.?\d{0,20}(?:e\+?\d\d?)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower(), re.ASCII
    )
    count = int(Fraction(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")) if match else 0
    if not match or count < 1:
        raise ValueError(f"the {what} must be positive, as in 4.5GB, 700MiB or 229000000, not {size!r}")
    if isinstance(size, str) and not match[2] and count != Fraction(match[1]):
        raise ValueError(f"the {what} {size!r} needs a unit, as in {match[1]}GB")
    return count


def size_in_words(size: float) -> str:
    return _scaled(size, (" bytes", " kB", " MB", " GB", " TB", " PB"))


def count_in_words(count: float) -> str:
    return _scaled(count, ("", "k", "M", "B", "T"))


def duration_in_words(seconds: float) -> str:
    if seconds < 90:
        return counted(max(1, round(seconds)), "second")
    return f"{round(seconds / 60)} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def natural_order(name: str) -> list[str]:
    """A sort key that puts 2 before 10."""
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def closest_to(word: str, valid: Iterable[str]) -> str | None:
    """What a misspelt word was probably meant to be."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, list(valid), n=1)), None)


def cause_of(error: BaseException) -> str:
    """Another library's error in one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Text from a file, with line breaks and terminal control codes spelled out."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _scaled(number: float, units: Sequence[str]) -> str:
    number = min(number, 1000 ** len(units))
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}{units[-1]}"

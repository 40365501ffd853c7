"""Numbers and names as people should read them."""

from collections.abc import Sequence


def size_in_words(size: float) -> str:
    return _scaled(size, (" bytes", " kB", " MB", " GB", " TB", " PB"))


def count_in_words(count: float) -> str:
    return _scaled(count, ("", "k", "M", "B", "T"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def cause_of(error: BaseException) -> str:
    """Another library's error in one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Text from a file, with line breaks and terminal control codes spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _scaled(number: float, units: Sequence[str]) -> str:
    number = min(number, 1000 ** len(units))
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}{units[-1]}"

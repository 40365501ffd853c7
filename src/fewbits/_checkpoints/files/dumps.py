"""visq's dump folders: a subfolder for each sample, with a .npy for each tensor, and an index of their names."""

import codecs
import math
import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from fewbits._files import parse_json_object
from fewbits._words import counted, first_few

NEW_INDEX = "tensors.json"
OLD_INDEX = "tensors.txt"
SCALES = "scales.txt"


class SampleMismatch(ValueError, RuntimeError):
    """visq raises RuntimeError for this."""


class MissingScale(ValueError, KeyError):
    """visq raises KeyError for this."""

    __str__ = ValueError.__str__


@dataclass
class Dump:
    folder: Path
    #: From a file's name without .npy, to its tensor's.
    names: dict[str, str]
    samples: list[str]

    def files(self, sample: str) -> dict[str, str]:
        """Map each tensor that the sample has to its file's path."""
        folder = os.path.join(self.folder, sample)
        found = {}
        for file in os.listdir(folder):
            if file.endswith(".npy") and not file.startswith("._"):
                name = self.names.get(_composed(file.removesuffix(".npy")))
                if name is None:
                    raise ValueError(f"{os.path.join(folder, file)} is not in the index, so its tensor has no name")
                found[name] = folder + os.sep + file
        return found


def is_dump(path: str | os.PathLike[str]) -> bool:
    return any(os.path.isfile(os.path.join(os.path.expanduser(path), index)) for index in (NEW_INDEX, OLD_INDEX))


def open_dumps(reference: str | os.PathLike[str], actual: str | os.PathLike[str]) -> tuple[Dump, Dump]:
    """A folder that has no index of its own takes the other's."""
    folders = [Path(os.path.expanduser(path)) for path in (reference, actual)]
    samples = [_samples(folder) for folder in folders]
    indexes = [_index(folder) for folder in folders if is_dump(folder)]
    if not indexes:
        raise FileNotFoundError(f"{reference} has neither {NEW_INDEX} nor {OLD_INDEX}")
    if samples[0] != samples[1]:
        lonely = first_few(sorted(set(samples[0]) ^ set(samples[1])))
        raise SampleMismatch(
            f"the samples mismatch: {reference} has {counted(len(samples[0]), 'sample')} and {actual} has "
            f"{len(samples[1])}; on one side only: {lonely}"
        )
    return Dump(folders[0], indexes[0], samples[0]), Dump(folders[1], indexes[-1], samples[1])


def read_scales(folder: Path) -> dict[str, float] | None:
    """Return the usable entries of scales.txt, which is JSON despite its name, or None if there is no such file."""
    path = folder / SCALES
    if not path.is_file():
        return None
    scales = {}
    for name, scale in parse_json_object(path.read_bytes(), str(path)).items():
        if type(scale) in (int, float) and 0 < scale < 1e308:
            scales[name.strip()] = float(scale)
    return scales


def missing_scale(folder: Path, names: list[str]) -> MissingScale:
    cause = "has no positive scale" if (folder / SCALES).is_file() else "is missing, so there is no scale"
    return MissingScale(f"{folder / SCALES} {cause} for {first_few(names)}")


def _samples(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith((".", "__"))]
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


def _index(folder: Path) -> dict[str, str]:
    if (path := folder / NEW_INDEX).is_file():
        pairs = []
        for name, number in parse_json_object(path.read_bytes(), str(path)).items():
            if not str(number).strip().isdecimal():
                raise ValueError(f"{path} gives {name} the id {number!r}, which is not a whole number")
            pairs.append((str(int(number)), name.strip()))
        pairs.sort(key=lambda pair: int(pair[0]))
    else:
        path = folder / OLD_INDEX
        lines = (line.strip() for line in _text_of(path).splitlines())
        pairs = [(_composed(name.replace("/", "_")[-255:]), name) for name in lines if name]
    names: dict[str, str] = {}
    for stem, name in pairs:
        if names.setdefault(stem, name) != name:
            raise ValueError(f"{path} puts both {names[stem]} and {name} in {stem}.npy, so one of them was lost")
    return names


def _text_of(path: Path) -> str:
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None


def _composed(name: str) -> str:
    """Some file systems store an accent apart from its letter, and in an ASCII locale it comes as escaped bytes."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="surrogateescape"))

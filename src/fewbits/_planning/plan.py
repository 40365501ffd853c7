"""A scheme for each tensor, and its JSON."""

import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fewbits._files import read_json_object, render_json, write_atomically
from fewbits._formats import Scheme, activations_named
from fewbits._outputs import check_output
from fewbits._targets.memory import ContextMemory
from fewbits._targets.registry import target_named
from fewbits._targets.spelling import with_its_rule
from fewbits._version import __version__
from fewbits._words import counted, printable, size_in_words

#: Version 1 had no `activations`.
VERSION = 2


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan:
    """What `plan` chose, for `export`. `print` it for a summary. docs/plans.md describes its JSON."""

    #: Each tensor's scheme, or None to keep it as it is.
    schemes: dict[str, str | None]
    #: For some tensors: how their inputs are rounded, or None to leave them so whatever `export` is asked for.
    activations: dict[str, str | None] = field(default_factory=dict)
    #: The shapes that the plan was made for, where known.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    source: str = ""
    target: str | None = None
    #: What was predicted when the plan was made: mean bits of the quantized tensors, KL without calibration, file size.
    bits: float | None = None
    kl: float | None = None
    nbytes: int | None = None
    #: If it was made for a context: what llama.cpp needs for that, beside the file.
    memory: ContextMemory | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON with a line for each tensor."""
        shapes = {name: {"shape": list(shape)} for name, shape in self.shapes.items()}
        inputs = {name: {"activations": scheme and str(scheme)} for name, scheme in self.activations.items()}
        spellings = {name: _spelling_of(scheme) for name, scheme in self.schemes.items()}
        document = {
            "version": VERSION,
            "fewbits": __version__,
            "source": self.source,
            "target": self.target,
            "predicted": {"bits": self.bits, "kl": self.kl, "bytes": self.nbytes},
            **({"memory": asdict(self.memory)} if self.memory else {}),
            "tensors": [
                {"name": name, "scheme": spelling, **inputs.get(name, {}), **shapes.get(name, {})}
                for name, spelling in spellings.items()
            ],
        }
        write_atomically(check_output(path, self.source), render_json(document).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a saved plan, which may have been edited."""
        document = read_json_object(Path(os.path.expanduser(path)))
        try:
            return cls(**_fields(document))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def __str__(self) -> str:
        counts = Counter(
            f"{scheme}, inputs in {inputs}" if (inputs := self.activations.get(name)) else str(scheme)
            for name, scheme in self.schemes.items()
            if scheme
        )
        width = max(map(len, counts), default=0)
        kept = len(self.schemes) - counts.total()
        lines = [f"{printable(scheme):<{width}}  {counted(count, 'tensor')}" for scheme, count in counts.most_common()]
        if kept:
            lines.append(f"{'as stored':<{width}}  {counted(kept, 'tensor')}")
        lines.append("")
        if self.bits is not None:
            lines.append(f"Bits a value, over the quantized tensors: {self.bits:.3f}")
        if self.nbytes is not None:
            lines.append(f"Predicted file size: {size_in_words(self.nbytes)}")
            if self.memory is not None:
                lines.append(self.memory.describe(self.nbytes))
        if self.kl is not None:
            lines.append(f"Predicted KL without calibration: {self.kl:.4g} nats per token")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan for {self.source!r}: {counted(len(self.schemes), 'tensor')}>"


def _spelling_of(scheme: str | Scheme | None) -> str | None:
    return with_its_rule(scheme) if isinstance(scheme, Scheme) else scheme


def _fields(document: dict[str, Any]) -> dict[str, Any]:
    version = document.get("version")
    # A program that rewrites JSON may spell 1 as 1.0.
    version = int(version) if isinstance(version, float) and version.is_integer() else version
    if type(version) is int and version > VERSION:
        raise ValueError(f"it is a version {version} plan, but this fewbits reads up to {VERSION}. Upgrade it.")
    if type(version) is not int or version < 1 or not isinstance(document.get("tensors"), list):
        hint = "; make one from this report with: fewbits plan" if "rows" in document else ""
        raise ValueError(f"it is not a fewbits plan: it lacks a version or tensors{hint}")
    schemes: dict[str, str | None] = {}
    activations: dict[str, str | None] = {}
    shapes = {}
    for number, entry in enumerate(document["tensors"], 1):
        match entry:
            case {"name": str(name), "scheme": str() | None as scheme}:
                if name in schemes:
                    raise ValueError(f"{name} is listed twice")
            case _:
                raise ValueError(f"entry {number} of tensors needs a name, and a scheme or null")
        try:
            schemes[name] = None if scheme is None else with_its_rule(scheme)
            if "activations" in entry:
                activations[name] = None if (inputs := entry["activations"]) is None else activations_named(inputs).name
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name}: {error}") from None
        if (shape := entry.get("shape")) is not None:
            if not isinstance(shape, list) or not all(type(length) is int for length in shape):
                raise ValueError(f"the shape of {name} is not a list of integers")
            shapes[name] = tuple(shape)

    source = document.get("source", "")
    target = document.get("target")
    predicted = document.get("predicted", {})
    if not (isinstance(source, str) and isinstance(target, str | None) and isinstance(predicted, dict)):
        raise ValueError("its source and target must be strings, and predicted an object")
    bits, kl, size = figures = [predicted.get(key) for key in ("bits", "kl", "bytes")]
    if not all(figure is None or (type(figure) in (int, float) and 0 <= figure < 1e300) for figure in figures):
        raise ValueError("a predicted figure is not a number of at least 0")
    return {
        "schemes": schemes,
        "activations": activations,
        "shapes": shapes,
        "source": source,
        "target": None if target is None else target_named(target).name,
        "bits": bits,
        "kl": kl,
        "nbytes": size,
        "memory": _memory_in(document.get("memory")),
    }


def _memory_in(entry: object) -> ContextMemory | None:
    match entry:
        case None:
            return None
        case {"tokens": tokens, "cache": cache, "buffers": buffers}:
            if all(type(count) is int and 0 <= count < 2**63 for count in (tokens, cache, buffers)) and tokens:
                return ContextMemory(tokens, cache, buffers)
    raise ValueError("its memory needs tokens, cache and buffers, as whole numbers")

"""What an export wrote, and which claims about it were checked."""

import math
import os
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints import Checkpoint
from fewbits._engines.score import EmbeddingScore, Score
from fewbits._formats import ACTIVATIONS
from fewbits._planning import Plan
from fewbits._targets.layout import Loading, Serving
from fewbits._targets.memory import ContextMemory
from fewbits._words import counted, first_few, printable, size_in_words

#: Tensors of these roles are kept for that reason, whatever else holds of them.
_KEPT_BY_ROLE = (Role.EMBEDDING, Role.HEAD, Role.ROUTER, Role.VISION, Role.DRAFT, Role.OTHER)
ADAPTERS_DO_NOT_FIT = "Channel scales were folded into the weights, so the original's adapters (LoRA) will not fit."
READ_BACK = "Read back: every tensor decodes to what was meant."


class _Command(str):
    """A line to be copied, which must not be wrapped."""


class Kept(NamedTuple):
    """Weights that stay as they were stored, for one reason."""

    reason: str
    names: list[str]
    #: Of all the model's values.
    share: float


@dataclass(frozen=True, kw_only=True)
class Exported:
    """What `export` wrote. `print` it for a summary."""

    #: Of a split GGUF, the first file. `nbytes` counts them all.
    path: Path
    nbytes: int
    #: With a context: the `cache` and the `buffers` that llama.cpp needs for its `tokens`, in bytes.
    memory: ContextMemory | None = None
    #: The file beside a GGUF that holds its vision or audio tower. `nbytes` does not count it.
    projector: Path | None = None
    #: How many tensors were quantized, and their mean bits a value.
    tensors: int
    bits: float
    #: The share of the model's values that were quantized, and the bits a value of all its tensors together.
    share: float
    overall_bits: float
    kept: list[Kept] = field(default_factory=list)
    #: For each scheme that the runtime rounds inputs to, how many tensors have it. And "fp8" if it rounds the cache.
    activations: dict[str, int] = field(default_factory=dict)
    kv_cache: str | None = None
    #: False once channel scales were folded between tensors, which changes what an adapter reads.
    adapters_fit: bool = True
    loading: Loading
    serving: Serving | None = None
    #: With text: how far the written model is from the original, and on which text. Calibration did not see it.
    score: Score | EmbeddingScore | None
    scored_on: str | None
    #: What ran a GGUF for that: "llama.cpp", or "transformers" with its decoded weights.
    scored_in: str | None = None
    #: The plan that was made for a budget.
    plan: Plan | None = None
    notes: list[str]

    @property
    def kl(self) -> float | None:
        """The measured KL, in nats per token. An embedding model has none: its `score` has a cosine."""
        return self.score.kl if isinstance(self.score, Score) else None

    def __str__(self) -> str:
        return "\n".join(map(wrapped, self._lines()))

    def _lines(self) -> Iterator[str]:
        size = size_in_words(self.nbytes)
        yield f"Wrote {self.path.name}: {size}, {self.overall_bits:.2f} bits a value over the whole model."
        if self.memory is not None:
            yield f"{self.memory.describe(self.nbytes)}."
        if self.tensors:
            only = "" if self.activations or self.kv_cache else " (weights only)"
            tensors = counted(self.tensors, "tensor")
            yield f"Quantized {tensors}, {_percent(self.share)} of the values, to {self.bits:.2f} bits{only}."
        for name, count in self.activations.items():
            kind = "a static scale" if ACTIVATIONS[name].is_static else "dynamic scales"
            yield f"The inputs of {counted(count, 'tensor')} are rounded to {name}, with {kind}."
        if self.kv_cache:
            yield f"The KV cache is rounded to {self.kv_cache}, with static scales."
        if self.kept and self.tensors:
            yield f"Kept as stored, {_percent(1 - self.share)} of the values:"
            for reason, names, share in self.kept:
                yield f"{_percent(share):>7}  {reason}: {first_few(names, 1)}"
        if not self.adapters_fit:
            yield ADAPTERS_DO_NOT_FIT
        yield READ_BACK
        yield loading_line(self.loading)
        if self.score is not None:
            yield from self._score_lines(self.score)
        yield from self.notes
        if self.projector is not None and self.memory is not None:
            yield f"That memory has no room for the projector. With more, add --mmproj {self.projector.name}"
        if self.serving is not None:
            yield from self.serving.cautions
            if self.serving.command:
                yield from self._serve_lines(self.serving.command)
            yield self.serving.detail

    def _score_lines(self, score: Score | EmbeddingScore) -> Iterator[str]:
        rounded = []
        if self.activations:
            rounded.append("activations")
        if self.kv_cache:
            rounded.append("cache")
        counting = f", with the {' and '.join(rounded)} rounded" if rounded else ""
        where = f", in {self.scored_in}" if self.scored_in else ""
        yield f"Measured on {score.tokens:,} tokens of {self.scored_on}{counting}{where}:"
        if isinstance(score, EmbeddingScore):
            yield f"  {score}"
            return
        yield f"  KL {score.kl:.4g} nats per token, with a standard error of {score.standard_error:.2g}"
        yield f"  the same top token {score.same_top:.1%} of the time"
        yield f"  perplexity {score.perplexity:.2f}; the original's is {score.original_perplexity:.2f}"

    def _serve_lines(self, command: str) -> Iterator[str]:
        def line(spell: Callable[[Path], Path]) -> _Command:
            words = f"  {command} {_as_argument(spell(self.path))}"
            if self.projector is not None and self.memory is None:
                words += f" --mmproj {_as_argument(spell(self.projector))}"
            return _Command(words)

        whole = line(lambda path: path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        if len(whole) <= 80:
            yield from ("Serve it with:", whole)
        else:
            yield from ("Serve it, from the folder that holds it, with:", line(lambda path: Path(path.name)))


def loading_line(loading: Loading) -> str:
    if loading.is_checked:
        return f"Loads: {loading.detail}."
    return f"Not checked in a runtime: {loading.detail}."


def fields_of(exported: Exported) -> dict[str, Any]:
    """Return what JSON can hold of it, which is all but its paths and its plan."""
    fields = {name: value for name, value in vars(exported).items() if name not in ("path", "projector", "plan")}
    fields["score"] = exported.score._asdict() if exported.score else None
    fields["memory"] = asdict(exported.memory) if exported.memory else None
    return fields


def exported_from(fields: Mapping[str, Any], path: Path) -> Exported:
    """Undo `fields_of`, after JSON has made lists of the tuples."""
    rebuilt = dict(fields)
    rebuilt["kept"] = [Kept(*each) for each in fields["kept"]]
    rebuilt["loading"] = Loading(*fields["loading"])
    command, detail, cautions = fields["serving"]
    rebuilt["serving"] = Serving(command, detail, tuple(cautions))
    if fields["memory"]:
        rebuilt["memory"] = ContextMemory(**fields["memory"])
    if score := fields["score"]:
        rebuilt["score"] = Score(**score) if "kl" in score else EmbeddingScore(**score)
    return Exported(path=path, **rebuilt)


def _as_argument(path: Path) -> str:
    return shlex.quote(os.path.join(os.curdir, path) if str(path).startswith("-") else str(path))


def wrapped(line: str) -> str:
    if isinstance(line, _Command):
        return printable(line)
    indent = " " * 9 if line.startswith(" ") else ""
    return textwrap.fill(printable(line), 80, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def count_values(checkpoint: Checkpoint, architecture: Architecture) -> int:
    return sum(math.prod(t.shape) for t in checkpoint.tensors if architecture.role(t.name) is not Role.BUFFER)


def kept_weights(checkpoint: Checkpoint, architecture: Architecture, reasons: Mapping[str, str]) -> list[Kept]:
    """The tensors of two or more dimensions that are not quantized, by reason, the largest first."""
    groups: dict[str, list[str]] = {}
    for tensor in sorted(checkpoint.tensors, key=lambda tensor: -math.prod(tensor.shape)):
        role = architecture.role(tensor.name)
        if tensor.encoding is None and len(tensor.shape) > 1 and role is not Role.BUFFER:
            groups.setdefault(_reason(tensor.name, architecture, reasons), []).append(tensor.name)
    total = count_values(checkpoint, architecture)
    shares = {
        reason: sum(math.prod(checkpoint[name].shape) for name in names) / total for reason, names in groups.items()
    }
    return [Kept(reason, groups[reason], shares[reason]) for reason in sorted(groups, key=lambda each: -shares[each])]


def _reason(name: str, architecture: Architecture, reasons: Mapping[str, str]) -> str:
    role = architecture.role(name)
    experts = architecture.experts
    if role in _KEPT_BY_ROLE and not reasons.get(name, "").startswith("converted"):
        return role.value
    # The export may have stacked or split these experts.
    aliases = (name, experts.stack_of(name) or name, *experts.part_names(name, 0))
    reason = next((reasons[alias] for alias in aliases if alias in reasons), None)
    if reason is None:
        return "biases" if name.endswith("bias") else Role.OTHER.value
    return f"experts ({reason})" if role is Role.EXPERT else reason


def _percent(share: float) -> str:
    """Never 0 or 100 for a share that is neither."""
    return f"{min(max(100 * share, 0.1), 99.9) if 0 < share < 1 else 100 * share:.1f}%"

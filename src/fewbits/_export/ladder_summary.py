"""What a ladder wrote, and which claims about it were checked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fewbits._engines.score import EmbeddingScore, Score
from fewbits._export.summary import ADAPTERS_DO_NOT_FIT, READ_BACK, Exported, loading_line, wrapped
from fewbits._targets.gguf.hub_names import command_from_hub
from fewbits._words import counted, printable, size_in_words


@dataclass(frozen=True, kw_only=True)
class Ladder:
    """The folder of GGUFs that `export` wrote for a list of schemes or sizes. `print` it for a summary."""

    path: Path
    #: By the tag that ends each file's name: those of the schemes, and then those of the sizes.
    files: dict[str, Exported]
    projector: Path | None
    imatrix: Path | None
    #: On the folder as a whole. Each of the `files` has its own.
    notes: list[str]

    def __str__(self) -> str:
        nbytes = sum(file.nbytes for file in self.files.values())
        title = f"Wrote {self.path.name}: {counted(len(self.files), 'GGUF')}, {size_in_words(nbytes)} in all."
        return "\n".join([wrapped(title), "", *self._table(), "", *map(wrapped, self._remarks())])

    def _table(self) -> list[str]:
        by_size = sorted(self.files.items(), key=lambda item: item[1].nbytes)
        rows = [{"tag": printable(tag)} | _cells_of(file) for tag, file in by_size]
        headings = list(dict.fromkeys(heading for row in rows for heading in row))
        lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return [_aligned(line, widths) for line in lines]

    def _remarks(self) -> Iterator[str]:
        """What holds of every file is said once. Anything else follows the tags of those that it is true of."""
        tags_by_remark: dict[str, list[str]] = {}
        for tag, file in self.files.items():
            for remark in dict.fromkeys(_remarks_on(file)):
                tags_by_remark.setdefault(remark, []).append(tag)
        for remark, tags in tags_by_remark.items():
            if len(tags) == len(self.files):
                yield remark
        for remark, tags in tags_by_remark.items():
            if len(tags) < len(self.files):
                yield f"{', '.join(tags)}: {remark}"
        yield from self.notes

        tag, first = next(iter(self.files.items()))
        others = ["README.md", *(path.name for path in (self.imatrix, self.projector) if path)]
        yield f"The files are named like {first.path.name}. Beside them: {', '.join(others)}."
        if first.serving is not None and first.serving.command:
            yield "Once the folder is on the hub, serve a file by its tag:"
            skips_projector = self.projector is not None and first.memory is not None
            yield f"  {command_from_hub(first.serving.command, tag, skips_projector=skips_projector)}"


def _cells_of(file: Exported) -> dict[str, str]:
    cells = {"size": size_in_words(file.nbytes), "bits a value": f"{file.overall_bits:.2f}"}
    score = file.score
    if isinstance(score, Score):
        cells["KL"] = f"{score.kl:.4g}"
        cells["same top"] = f"{score.same_top:.1%}"
        cells["perplexity"] = f"{score.perplexity:.2f}"
    elif isinstance(score, EmbeddingScore):
        cells["mean cosine"] = f"{score.cosine:.6f}"
    return cells


def _aligned(cells: list[str], widths: list[int]) -> str:
    numbers = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
    return "  ".join([cells[0].ljust(widths[0]), *numbers]).rstrip()


def _remarks_on(file: Exported) -> Iterable[str]:
    if file.score is None:
        yield "The KL was not measured. For that, give --text or --eval-text."
    else:
        yield f"Measured on {file.score.tokens:,} tokens of {file.scored_on}, in {file.scored_in}."
    if isinstance(file.score, Score):
        yield f"The original's perplexity is {file.score.original_perplexity:.2f}."
    if file.memory is not None:
        yield f"{file.memory.describe(file.nbytes)}."
    yield READ_BACK
    yield loading_line(file.loading)
    if not file.adapters_fit:
        yield ADAPTERS_DO_NOT_FIT
    yield from file.notes
    if file.serving is not None and not file.serving.command:
        yield file.serving.detail

"""Scoring an export against its original: a GGUF in llama.cpp where that can be done, and all else in transformers."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewbits._architectures import Role
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.local_paths import LONGEST_NAME, cut_to
from fewbits._checkpoints.runtime_rounding import with_scales_read
from fewbits._engines.llama_cpp import divergence as llama_cpp_divergence
from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.opening import OnText
from fewbits._engines.score import EmbeddingScore, Score
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._export.loading import as_gguf, file_at, uses_llama_cpp
from fewbits._export.options import ExportOptions
from fewbits._planning.choosing import Choice
from fewbits._progress import Stage, begin
from fewbits._targets import contents
from fewbits._targets.contents import VerificationError
from fewbits._targets.layout import Assignment, Layout, Loading
from fewbits._targets.provenance import CAVEAT, Figures
from fewbits._text.sources import HELD_BACK
from fewbits._words import printable


class Staged(NamedTuple):
    """An export that has been read back, and does not have its name yet."""

    layout: Layout
    folder: Path
    #: Its tensors that differ from the layout's.
    changed: Mapping[str, Tensor]
    loading: Loading
    #: The folder that keeps the original's logits, if other exports are scored against them too.
    record: Path | None


class Scored(NamedTuple):
    score: Score | EmbeddingScore
    #: The text, as the summary names it.
    text: str
    #: What ran a GGUF. For any other export there is no choice.
    engine: str | None
    #: As the export states them.
    figures: Figures


def disk_to_score(source: Checkpoint, options: ExportOptions) -> int:
    """Count what llama.cpp needs to score a folder's export: the folder as a GGUF, and its log-probabilities."""
    text = options.evaluation or options.text
    if text is None or source.gguf is not None or not uses_llama_cpp(options.kind):
        return 0
    tokens = (text.samples if options.evaluation else HELD_BACK) * text.seq_len
    embeddings = [tensor for tensor in source.tensors if source.architecture.role(tensor.name) is Role.EMBEDDING]
    vocabulary = max((tensor.shape[0] for tensor in embeddings), default=0)
    return source.nbytes + 2 * tokens * vocabulary


def tokens_to_score(engine: OnText, options: ExportOptions) -> Any:
    return engine.samples.held_back if options.text else engine.samples.tokens


def score(engine: OnText, choice: Choice, staged: Staged, options: ExportOptions) -> Scored | None:
    tokens = tokens_to_score(engine, options)
    text = options.evaluation or options.text
    if text is None or not len(tokens):
        engine.notes.append("No text was left after the calibration samples, so the KL was not measured.")
        return None

    is_gguf = options.kind.is_checked_in_llama_cpp
    if isinstance(engine, GgufOnText) or (is_gguf and staged.loading.is_checked):
        found = _score_in_llama_cpp(engine, staged, np.asarray(tokens), options)
        ran_in = "llama.cpp"
    else:
        found = _score_in_transformers(engine, choice, staged, tokens, options)
        ran_in = "transformers"

    is_held_back = options.evaluation is None
    remark = ", held back from calibration" if is_held_back else ""
    figures: dict[str, float | str] = {"scored_on": cut_to(printable(text.public_label), LONGEST_NAME) + remark}
    if is_gguf:
        figures["scored_in"] = ran_in
    figures |= _figures_of(found)

    measure, elsewhere = ("KL", "more") if isinstance(found, Score) else ("cosine", "less")
    flattery = f"Text like the calibration text flatters the {measure}."
    if is_held_back:
        engine.notes.append(f"{flattery} To score on other text, give --eval-text.")
    if is_held_back or engine.samples.shares_evaluation:
        figures[CAVEAT] = f"{flattery} Expect {elsewhere} on other text."
    return Scored(found, text.label + remark, ran_in if is_gguf else None, figures)


def _score_in_transformers(
    engine: ModelOnText, choice: Choice, staged: Staged, tokens: Any, options: ExportOptions
) -> Score:
    """Run the model with the tensors that were written, as its runtime would."""
    from fewbits._engines.transformers import divergence

    # The layout has already narrowed the weights that become another float.
    model = choice.model
    layout = staged.layout
    narrowed = [matrix for name in choice.assignment.dtypes for matrix in model.matrices_of(name)]
    original = engine.stream.of(layout.tensors.with_tensors({name: model.matrices[name] for name in narrowed}))
    quantized = layout.tensors.with_tensors(staged.changed)
    activations = with_scales_read(layout.activations, staged.changed)
    return divergence.score(original, quantized, tokens, engine.scratch, options.workers.progress, activations)


def _score_in_llama_cpp(engine: OnText, staged: Staged, tokens: Any, options: ExportOptions) -> Score | EmbeddingScore:
    layout = as_gguf(staged.layout)
    progress = options.workers.progress
    found: Score | EmbeddingScore
    if staged.record is None or (isinstance(engine, GgufOnText) and engine.file.embeds):
        with _reference(engine, staged, options) as reference, layout.loadable(staged.folder) as path:
            export = file_at(path, "the export", layout)
            (found,) = llama_cpp_divergence.score(reference, [export], tokens, staged.folder, progress)
    else:
        if not llama_cpp_divergence.is_recorded(staged.record):
            with _reference(engine, staged, options) as reference:
                llama_cpp_divergence.record(reference, tokens, staged.record, progress)
        with layout.loadable(staged.folder) as path:
            export = file_at(path, "the export", layout)
            found = llama_cpp_divergence.score_on_record(export, tokens, staged.record, progress)
    if not found.is_finite:
        raise VerificationError("in llama.cpp the export gives NaN, and its source does not. Nothing was written.")
    return found


@contextmanager
def _reference(engine: OnText, staged: Staged, options: ExportOptions) -> Iterator[GgufFile]:
    """Yield the source as a GGUF. A folder is written as one for the time being, with no weight changed."""
    if isinstance(engine, GgufOnText):
        yield engine.file
        return
    begin(Stage.REFERENCE)
    model = as_gguf(staged.layout).model
    layout = model.layout(Assignment(schemes={}, dtypes={}, activations={}, largest={}))
    weights = layout.quantized({})
    with tempfile.TemporaryDirectory(dir=staged.folder) as folder:
        slots, _ = layout.start_files(weights, Path(folder))
        options.workers.run(contents.write, [layout.tensors], [((name,), None, slots[name]) for name in weights])
        with layout.loadable(Path(folder)) as path:
            yield file_at(path, model.source.label, layout)


def _figures_of(found: Score | EmbeddingScore) -> Figures:
    if isinstance(found, EmbeddingScore):
        return {"scored_tokens": found.tokens, "cosine": found.cosine, "worst_cosine": found.worst_cosine}
    return {
        "scored_tokens": found.tokens,
        "kl": found.kl,
        "kl_standard_error": found.standard_error,
        "same_top_token": found.same_top,
        "perplexity": found.perplexity,
        "original_perplexity": found.original_perplexity,
    }

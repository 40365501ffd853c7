"""A diff of GGUFs on text: the score that llama.cpp gives, and each tensor's share of the blame."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fewbits._analysis.differences import Difference
from fewbits._analysis.measured_kl import SAMPLES_FOR_BLAME, with_score
from fewbits._checkpoints import Checkpoint
from fewbits._engines.llama_cpp.divergence import as_llama_perplexity, score
from fewbits._engines.llama_cpp.gguf_file import gguf_file_of
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.llama_cpp.process import LlamaCppError, Progress
from fewbits._engines.llama_cpp.sensitivity import blame
from fewbits._engines.score import EmbeddingScore, Score
from fewbits._report import Report, finite_or_none, gaps
from fewbits._report.rows import COSINE_LOSS
from fewbits._words import first_few

_HEAD = Difference("head", gaps.NOT_COMPARED, "the cosine is that of the embeddings which the model's head reads")


def scores_of(model: GgufOnText, actuals: Sequence[Checkpoint], progress: Progress) -> list[Score | EmbeddingScore]:
    tokens = model.samples.tokens
    files = [gguf_file_of(actual) for actual in actuals]
    return score(model.file, files, tokens, model.spill, progress, as_llama_perplexity(tokens.shape[1]))


def with_gguf_score(
    report: Report, model: GgufOnText, found: Score | EmbeddingScore, settings: Collection[str], label: str
) -> Report:
    """`settings` names the differences that lie in the actual's keys, with which llama.cpp has run it."""
    figure = "KL" if isinstance(found, Score) else "cosine"
    notes = report.notes + model.notes
    differences = report.differences
    if isinstance(found, EmbeddingScore) and found.leaves_out_head:
        differences = [*differences, _HEAD.entry(report.exclude)]

    entries = gaps.differences_with(report, gaps.DIFFERS, gaps.NOT_COMPARED, gaps.EXCLUDED)
    if left_out := list(dict.fromkeys(entry["name"] for entry in entries if entry["name"] not in settings)):
        notes.append(f"Both files ran on the reference's tokens, so the {figure} leaves out {first_few(left_out, 6)}.")
    excludes_setting = any(entry["name"] in settings for entry in gaps.differences_with(report, gaps.EXCLUDED))
    if excludes_setting or gaps.skipped_for(report, gaps.EXCLUDED, gaps.NOT_INCLUDED):
        notes.append(f"llama.cpp runs whole files, so the {figure} also counts what was skipped on request.")
    if isinstance(found, Score):
        notes.append(f"llama.cpp scored the second half of each sample of {label}: {found.tokens:,} tokens.")
    else:
        notes.append(f"llama.cpp made {found.embeddings:,} embeddings from {found.tokens:,} tokens of {label}.")
    return with_score(replace(report, notes=notes, differences=differences), found)


def with_gguf_blame(report: Report, model: GgufOnText, actual: Checkpoint, progress: Progress) -> Report:
    """Give each matrix that differs the loss that its own error is predicted to cause."""
    names = []
    for row in report.rows:
        is_in_both = "actual_name" not in row and row["name"] in model.checkpoint
        if is_in_both and len(row["shape"]) >= 2 and not row["exact"] and not row["nonfinite"]:
            names.append(row["name"])
    if not names:
        return report
    samples = model.samples._replace(tokens=model.samples.tokens[:SAMPLES_FOR_BLAME])
    try:
        losses = blame(model._replace(samples=samples), actual, names, progress)
    except LlamaCppError as error:
        return replace(report, notes=[*report.notes, why_no_blame(error)])
    key = COSINE_LOSS if model.file.embeds else "kl"
    figures = {name: {key: finite_or_none(loss)} for name, loss in losses.items()}
    return replace(report, rows=[row | figures.get(row["name"], {}) for row in report.rows])


def why_no_blame(error: LlamaCppError) -> str:
    cause = str(error).partition(". ")[0]
    return f"No tensor is blamed: {cause}."

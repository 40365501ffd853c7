"""The gates of `fewbits diff`."""

import math
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from fewbits._report import Report, full_label, quality
from fewbits._report.gaps import DIFFERS, IN_THE_KL, NOT_COMPARED, differences_with, uncompared_weights, unknown_methods
from fewbits._words import counted, first_few

_HAS_NO_KL = "gives embeddings, which have no KL: use --min-cosine"
_HAS_NO_COSINE = "is no GGUF of an embedding model, so it has no cosine: use --max-kl"


class Gates(NamedTuple):
    min_sqnr: float | None
    max_kl: float | None
    min_cosine: float | None

    def check_values(self, *, has_text: bool) -> None:
        if self.min_sqnr is not None and math.isnan(self.min_sqnr):
            raise ValueError("--min-sqnr must be a number, not nan")
        if self.max_kl is not None and not (has_text and self.max_kl >= 0):
            raise ValueError("--max-kl needs --text, and a number that is not negative")
        if self.min_cosine is not None and not (has_text and -1 <= self.min_cosine <= 1):
            raise ValueError("--min-cosine needs --text, and a number from -1 to 1")

    def check_fit(self, reference: str, *, embeds: bool) -> None:
        if embeds and self.max_kl is not None:
            raise ValueError(f"{reference} {_HAS_NO_KL}")
        if not embeds and self.min_cosine is not None:
            raise ValueError(f"{reference} {_HAS_NO_COSINE}")

    def failures(self, report: Report, *, are_dumps: bool) -> Iterator[str]:
        self.check_fit(report.source, embeds="cosine" in (report.score or {}))
        if self.min_sqnr is not None:
            yield from _below_sqnr(report, self.min_sqnr)
        if self.max_kl is not None:
            yield from _above_kl(report.kl, self.max_kl)
        if self.min_cosine is not None and report.score is not None:
            yield from _below_cosine(report.score["cosine"], self.min_cosine)
        # Dump folders hold activations, which a quantized graph may rightly lack.
        if any(limit is not None for limit in self) and not are_dumps:
            yield from _uncompared(report)
            yield from _other_model(report, judges_kl=self.max_kl is not None)


def _below_sqnr(report: Report, min_sqnr: float) -> Iterator[str]:
    failed = [row for row in report.rows if quality(row) < min_sqnr or quality(row) == -math.inf]
    if failed:
        names = first_few([full_label(row) for row in sorted(failed, key=quality)], 2)
        yield f"{counted(len(failed), 'tensor')} below {min_sqnr:g} dB: {names}"


def _above_kl(kl: float | None, max_kl: float) -> Iterator[str]:
    if kl is None:
        yield "the KL is not finite"
    elif kl > max_kl:
        yield f"the KL is {kl:.4g}, above {max_kl:g}"


def _below_cosine(cosine: float | None, min_cosine: float) -> Iterator[str]:
    if cosine is None:
        yield "the cosine is not finite"
    elif cosine < min_cosine:
        yield f"the mean cosine is {cosine:.8g}, below {min_cosine:.8g}"


def _uncompared(report: Report) -> Iterator[str]:
    for method in unknown_methods(report):
        way_out = f"To judge by the tensors alone, give --exclude {method}"
        yield f"fewbits does not know the quantization method {method}. {way_out}."
    for cause, names in uncompared_weights(report).items():
        listed = f"{counted(len(names), 'weight')} {cause}: {first_few(names, 2)}"
        yield f"{listed}. To judge the rest without them, use --exclude."


def _other_model(report: Report, judges_kl: bool) -> Iterator[str]:
    verbs = {DIFFERS: "differs", NOT_COMPARED: "not compared"}
    if not judges_kl:
        verbs[IN_THE_KL] = "not compared without --max-kl"
    for entry in differences_with(report, *verbs):
        cause = f"{entry['name']} {verbs[entry['status']]}: {entry['detail']}"
        yield f"{cause}. To judge without that, give --exclude {shlex.quote(entry['name'])}."

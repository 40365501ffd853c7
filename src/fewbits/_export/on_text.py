"""The stages of an export that run the model: writing its own text, calibrating, and scoring."""

import hashlib
import json
import statistics
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fewbits._analysis.kl import with_predicted_kl
from fewbits._calibration.effort import Effort
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.axes import input_axes
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.local_paths import LONGEST_NAME, cut_to
from fewbits._checkpoints.model_files import needed_files
from fewbits._checkpoints.runtime_rounding import with_scales_read
from fewbits._engines.transformers.opening import ModelOnText, OwnText, Run, open_on_text
from fewbits._engines.transformers.score import Score
from fewbits._export.budget import plan_within
from fewbits._export.drafts import Draft, Drafter
from fewbits._export.resuming import ResumeFolder, checksums_of
from fewbits._export.sizing import Losses, Menus
from fewbits._export.wanted import Budget, Wanted
from fewbits._file_names import is_loader_file
from fewbits._planning import Plan
from fewbits._progress import Stage, expect
from fewbits._report import Report
from fewbits._report.document import render
from fewbits._targets.encodings import seed_for
from fewbits._targets.provenance import CAVEAT, Figures
from fewbits._text.sources import Text
from fewbits._words import printable

_ANALYSIS = "analysis.json"


class OnText:
    def __init__(
        self, drafter: Drafter, wanted: Wanted, text: Text | OwnText, effort: Effort, run: Run, work: ResumeFolder
    ) -> None:
        source = drafter.source
        self.source, self.text, self.effort, self.work = source, text, effort, work
        own = round(text.samples * (effort.own_text if isinstance(text, OwnText) else effort.added_text))
        inputs = own, text.seq_len, run.evaluation is None, run.seed, run.device
        options = drafter.options
        schemes = wanted.schemes if isinstance(wanted, Plan) else wanted
        self._settings = schemes, drafter.target.name, drafter.asked, options.include, options.exclude, effort, inputs
        self._file_tokens = ""
        self.run = run._replace(
            stages=(*run.stages, *[Stage.GRADIENTS] * effort.feeds_rows, Stage.CALIBRATE, Stage.SCORE),
            sweeps=1 + effort.refinements,
            resumed_bytes=self._resumed_bytes,
            own_samples=own,
            spill=work.folder,
            own_text_folder=lambda: work.stage("own_text", self._identity, _tokenizer_identity(source), inputs),
        )

    @cached_property
    def model(self) -> ModelOnText:
        """Opened when first needed, since writing its own text takes a while."""
        return open_on_text(self.source, self.text, self.run)

    @cached_property
    def _identity(self) -> object:
        """Of the model, wherever it lies. This reads all of its weights, so it waits until nothing was refused."""
        return self.source.config, checksums_of(self.source.files)

    def _command(self) -> object:
        """All that decides which calibration this run does, as it is known before the model is loaded."""
        return self._identity, self._file_tokens, self._settings

    def _resumed_bytes(self, file_tokens: Any) -> int:
        """Work for other inputs does not count: it stays on the disk until this run is done."""
        self._file_tokens = _digest_of(file_tokens)
        return self.work.bytes_marked_for(self._command)

    @property
    def inputs(self) -> object:
        """All that the results depend on, but for the schemes."""
        tokens = self.model.samples.tokens
        return self._identity, _digest_of(tokens), tokens.shape, self.run.seed, self.run.device

    @property
    def scored_on(self) -> str:
        return self.run.evaluation.label if self.run.evaluation else f"{self.text.label}, held back from calibration"

    def figures(self, score: Score) -> Figures:
        """As the export states them."""
        text = self.run.evaluation or self.text
        name = cut_to(printable(text.public_label), LONGEST_NAME)
        figures: dict[str, float | str] = {
            "scored_on": name if self.run.evaluation else f"{name}, held back from calibration",
            "scored_tokens": score.tokens,
            "kl": score.kl,
            "kl_standard_error": score.standard_error,
            "same_top_token": score.same_top,
            "perplexity": score.perplexity,
            "original_perplexity": score.original_perplexity,
        }
        if self.run.evaluation is None or self.model.samples.shares_evaluation:
            figures[CAVEAT] = "Text like the calibration text flatters the KL. Expect more on other text."
        return figures

    def plan_within(self, budget: Budget, drafter: Drafter) -> Plan:
        options = drafter.options

        def with_kl(report: Report) -> Report:
            inputs = self.inputs, options.schemes, options.include, options.exclude, self.text.samples
            kept = KeptFiles(self.work.stage("analysis", inputs) / "predictions")
            if _ANALYSIS not in kept.names:
                predicted = with_predicted_kl(report, self.model, options, self.text.samples, will_calibrate=True)
                kept.write(_ANALYSIS, [render(predicted).encode()])
                kept.commit()
            expect({Stage.PREDICT: 0})  # An earlier run may have done it.
            return Report.load(kept.folder / _ANALYSIS)

        return plan_within(budget, drafter, with_kl)

    def losses(self, menus: Menus) -> Losses:
        """The predicted KL of each of these tensors in each of its schemes."""
        kept = KeptFiles(self.work.stage("analysis", self.inputs, menus, self.text.samples) / "predictions")
        if _ANALYSIS not in kept.names:
            from fewbits._engines.transformers.sensitivity import AsAnalyzed, predicted_kl

            (stream, samples, scratch, _), tensors = self.model, [self.source[name] for name in menus]
            axes = zip(menus, input_axes(self.source, tensors, None), strict=True)
            weights = {name: AsAnalyzed(axis or 0, seed_for(name, self.run.seed), menus[name]) for name, axis in axes}
            tokens = samples.tokens[: self.text.samples]
            found = predicted_kl(
                stream, tokens, weights, self.run.seed, scratch, self.run.progress, with_ends=True, will_calibrate=True
            )
            kept.write(_ANALYSIS, [json.dumps(found).encode()])
            kept.commit()
        expect({Stage.PREDICT: 0})
        found = json.loads((kept.folder / _ANALYSIS).read_bytes())
        # What the text never reached, such as an expert, is taken to be like the median of the others.
        typical = {
            scheme: statistics.median(
                [kls[menus[n].index(scheme)] for n, kls in found.items() if scheme in menus[n]] or [0]
            )
            for scheme in {scheme for menu in menus.values() for scheme in menu}
        }
        return {
            name: dict(zip(menu, found[name], strict=True)) if name in found else typical
            for name, menu in menus.items()
        }

    def calibrate(self, draft: Draft) -> Checkpoint:
        checkpoint, encodings = draft.arranged, draft.encodings
        model = self.model
        from fewbits._calibration.loop import Calibration

        layout = [(tensor.name, tensor.shape, tensor.dtype) for tensor in checkpoint.tensors]
        folder = self.work.stage("calibration", self.inputs, self.effort, layout, encodings, draft.rounding)
        self.work.mark(folder, self._command())
        model = model._replace(stream=model.stream.of(checkpoint))
        calibration = Calibration(model, encodings, draft.encode, draft.rounding, self.effort, folder)
        return calibration.run(self.run.seed, self.run.progress)

    def score(self, draft: Draft, written: Mapping[str, Tensor]) -> Score | None:
        """Of the draft's model with the `written` tensors, as a runtime rounds while it runs, against itself."""
        from fewbits._engines.transformers.divergence import score

        stream, samples, scratch, notes = self.model
        if not len(samples.held_back):
            notes.append("No text was left after the calibration samples, so the KL was not measured.")
            return None
        if self.run.evaluation is None:
            notes.append("Text like the calibration text flatters the KL. To score on other text, give --eval-text.")
        actual, rounding = draft.arranged.with_tensors(written), with_scales_read(draft.rounding, written)
        return score(stream.of(draft.arranged), actual, samples.held_back, scratch, self.run.progress, rounding)


def _digest_of(tokens: Any) -> str:
    return hashlib.sha256(tokens.numpy().tobytes()).hexdigest()


def _tokenizer_identity(source: Checkpoint) -> list[str]:
    assert source.folder is not None
    return checksums_of([source.folder / name for name in needed_files(source) if is_loader_file(name)])

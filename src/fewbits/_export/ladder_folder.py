"""A ladder's output. Each finished rung waits in the resume folder, and together they become a folder to upload."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.llama_cpp.lanes import scratch_folder
from fewbits._engines.llama_cpp.process import installed_version, is_installed
from fewbits._engines.opening import OnText
from fewbits._export import scoring, staging
from fewbits._export.conversion import Converted
from fewbits._export.ladder_requests import tag_of
from fewbits._export.ladder_summary import Ladder
from fewbits._export.loading import as_gguf
from fewbits._export.options import ExportOptions, size_limit_of
from fewbits._export.resuming import ResumeFolder, digest_of
from fewbits._export.rung import Rung
from fewbits._export.summary import exported_from, fields_of
from fewbits._export.writing import Place, Written
from fewbits._planning.request import Request
from fewbits._progress import LOG, Stage, expect_turns
from fewbits._targets.copying import copy_file
from fewbits._targets.gguf import hub_names
from fewbits._targets.layout import Assignment, Layout
from fewbits._targets.model import TargetModel
from fewbits._words import size_in_words

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix

_SUMMARY = "summary.json"


class LadderFolder:
    def __init__(self, source: Checkpoint, conversion: Converted, work: ResumeFolder, options: ExportOptions) -> None:
        self._source = source
        self._conversion = conversion
        self._work = work
        self._options = options
        self._base = hub_names.base_name(source)
        importance = options.imatrix.entries if options.imatrix else {}
        imatrix_key = {name: digest_of(values) for name, values in importance.items()}
        #: A key for the model and the imatrix.
        self.inputs = work.key_of_model(conversion.model.source), imatrix_key
        self._command = self.inputs, options.requests, options.selection, options.effort, options.text is None
        #: By tag.
        self._kept: dict[str, KeptFiles] = {}
        self._record: Path | None = None

    def more_disk(self) -> int:
        """Count what it needs beside the rungs, less those that an earlier run finished."""
        return self._projector_bytes() - self._work.bytes_marked_for(self._command)

    def named_layout(self, model: TargetModel, request: Request, assignment: Assignment) -> tuple[str, Layout]:
        """Return a rung's tag, and its layout under the name that it has in the folder."""
        tag = tag_of(request)
        if size_limit_of(request) is not None:
            unnamed = as_gguf(model.layout(assignment))
            tag = hub_names.tag_of_mix(unnamed.label(unnamed.outlined({})), tag)
        output = self._options.output_for(request)._replace(name=hub_names.rung_name(self._base, tag))
        return tag, model.with_output(output).layout(assignment)

    def unfinished(self, rungs: Sequence[Rung], engine: OnText | None, calibration_inputs: object) -> list[Rung]:
        """Look for the files that an earlier run finished, and check that the disk has room for the others."""
        options = self._options
        scored_on = None if engine is None else digest_of(scoring.tokens_to_score(engine, options))
        checked_in = installed_version() if is_installed() else None
        shared = self.inputs, calibration_inputs, options.effort, options.device, scored_on, checked_in
        keys = [(shared, rung.recipe, _headers_of(rung), rung.encodings) for rung in rungs]
        for rung, folder in zip(rungs, self._work.stages("writing", keys), strict=True):
            self._work.mark(folder, self._command)
            self._kept[rung.tag] = KeptFiles(folder / "files")

        unfinished = [rung for rung in rungs if _SUMMARY not in self._kept[rung.tag].names]
        needed = self._projector_bytes() + sum(rung.layout.nbytes for rung in unfinished)
        staging.check_room(options.destination, needed, "the ladder")
        if engine is not None and unfinished:
            self._record = self._work.stage("scoring", self.inputs, scored_on, checked_in) / "logits"
        turns = len(unfinished)
        expect_turns({Stage.WRITE: turns, Stage.VERIFY: turns, Stage.LOAD: turns, Stage.SCORE: 1 + turns})
        return unfinished

    def keep(self, rung: Rung, write: Callable[[Place], Written]) -> None:
        """Have a rung written, and keep it until the others are."""
        kept = self._kept[rung.tag]
        with scratch_folder(self._work.folder) as scratch:
            exported, figures = write(Place(scratch / next(iter(rung.layout.files)), record=self._record))
            for name in rung.layout.files:
                (scratch / name).rename(kept.folder / name)
                kept.add(name)
        kept.write(_SUMMARY, [json.dumps([fields_of(exported), figures]).encode()])
        kept.commit()
        measured = "" if exported.kl is None else f", KL {exported.kl:.4g}"
        LOG.info(f"Finished {rung.tag}: {size_in_words(exported.nbytes)}{measured}.")

    def publish(self, rungs: Sequence[Rung], imatrix: "Imatrix | None", recipe: str) -> Ladder:
        """Every rung must be finished. The folder gets its name only when it has all its files."""
        # The gguf package is slow to import.
        from fewbits._targets.gguf.imatrix_file import write_imatrix
        from fewbits._targets.gguf.ladder_card import Contents, Row, write_card

        destination = self._options.destination
        projector = self._conversion.projector
        projector_path = destination / self._conversion.projector_name if projector else None
        imatrix_path = destination / hub_names.imatrix_name(self._base) if imatrix else None

        files = {}
        rows = []
        for rung in rungs:
            fields, figures = json.loads((self._kept[rung.tag].folder / _SUMMARY).read_bytes())
            exported = exported_from(fields, destination / next(iter(rung.layout.files)))
            files[rung.tag] = replace(exported, projector=projector_path, plan=rung.plan())
            command = exported.serving.command if exported.serving else None
            rows.append(Row(rung.tag, exported.path.name, exported.nbytes, exported.memory, command, figures))
        contents = Contents(
            rows=rows,
            recipe=recipe,
            projector=projector_path.name if projector_path else None,
            imatrix=imatrix_path.name if imatrix_path else None,
        )

        with staging.staged(destination, None) as stage:
            # The user's texts are never copied, whatever their names.
            private_paths = tuple(Path(os.path.expanduser(name)).absolute() for name in self._options.private)
            notes = write_card(replace(self._source, private_paths=private_paths), contents, stage)
            if imatrix and imatrix_path:
                write_imatrix(imatrix, stage / imatrix_path.name)
            if projector and projector_path:
                copy_file(projector, stage / projector_path.name)
            for rung in rungs:
                for name in rung.layout.files:
                    staging.link_or_move(self._kept[rung.tag].folder / name, stage / name)
        return Ladder(path=destination, files=files, projector=projector_path, imatrix=imatrix_path, notes=notes)

    def _projector_bytes(self) -> int:
        projector = self._conversion.projector
        return projector.stat().st_size if projector else 0


def _headers_of(rung: Rung) -> Mapping[str, str]:
    """They hold all that comes from the tokenizer's files and the card."""
    model = as_gguf(rung.layout).model
    files = model.files(model.file_tensors(rung.layout.quantized(rung.encodings)), "", {})
    return {file.name: digest_of(file.header) for file in files}

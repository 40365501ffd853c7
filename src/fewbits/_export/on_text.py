"""The stages of an export that run the model on its calibration text: sampling, predicting KL, and calibrating."""

import json
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._calibration.in_llama_cpp import calibrate_gguf
from fewbits._calibration.input_squares import read_squares
from fewbits._calibration.rungs import Calibrated, RungToCalibrate, Shared, is_coarse
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.imatrix import Imatrix
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.model_files import needed_files
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.opening import OnText, open_on_text
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._export.ladder_imatrix import imatrix_of, weights_in_imatrix
from fewbits._export.loading import as_gguf
from fewbits._export.options import ExportOptions
from fewbits._export.resuming import ResumeFolder, checksums_of, digest_of
from fewbits._export.rung import Rung
from fewbits._export.scoring import disk_to_score
from fewbits._file_names import is_loader_file
from fewbits._formats import FloatType
from fewbits._planning import Plan
from fewbits._planning.candidates import Menus
from fewbits._planning.losses import Losses, losses_from_kl, predict_kl
from fewbits._planning.request import Budget
from fewbits._progress import Stage, expect
from fewbits._text.sources import Text

_PREDICTIONS = "analysis.json"


class Session(NamedTuple):
    """The model on its calibration text, and where the finished work on that is kept."""

    engine: OnText
    work: ResumeFolder
    #: The samples that were asked for. `--effort max` adds more, of the model's own.
    samples: int
    #: A key for all that the results depend on, but for the schemes.
    inputs: object
    #: A key for all that decides this calibration, as the next run will know it before it loads the model.
    command: object


class Prediction(NamedTuple):
    losses: Losses
    #: Has the gradients' moments for calibration, if it needs any.
    gradients_folder: Path | None


class CalibrationResults(NamedTuple):
    #: By each rung's tag: what calibration made of it, and the folder that holds that.
    rungs: dict[str, Calibrated]
    folders: dict[str, Path]
    imatrix: Imatrix | None

    def discard(self, tag: str) -> None:
        """Free the disk of a rung that has been written."""
        if tag in self.folders:
            shutil.rmtree(self.folders[tag], ignore_errors=True)


def start_session(
    source: Checkpoint, text: Text | OwnText, work: ResumeFolder, options: ExportOptions, disk: float
) -> Session:
    """Sample the text, or write it. `disk` is what the outputs will need."""
    effort = options.effort
    model_key = work.key_of_model(source)
    share_of_own_text = effort.own_text if isinstance(text, OwnText) else effort.added_text
    own_samples = round(text.samples * share_of_own_text)
    own_text_key = own_samples, text.seq_len, options.evaluation is None, options.seed, options.device
    requests = [request.schemes if isinstance(request, Plan) else request for request in options.requests]
    settings = requests, options.kind.name, options.selection, effort, own_text_key

    def command_for(file_tokens: Any) -> object:
        return model_key, digest_of(file_tokens), settings

    stages = [Stage.CALIBRATE, Stage.SCORE]
    if effort.feeds_rows and source.gguf is None:
        stages.insert(0, Stage.GRADIENTS)
    if any(isinstance(request, Budget) for request in options.requests):
        stages.insert(0, Stage.PREDICT)
    run = RunOptions(
        options.workers.progress,
        options.seed,
        options.device,
        tuple(stages),
        sweeps=1 + effort.refinements,
        rungs=sum(not isinstance(request, FloatType) for request in options.requests),
        scored_files=len(options.requests),
        own_samples=own_samples,
        evaluation=options.evaluation,
        spill=work.folder,
        more_disk=disk + disk_to_score(source, options),
        resumed_bytes=lambda file_tokens: work.bytes_marked_for(command_for(file_tokens)),
        own_text_folder=lambda: work.stage("own_text", model_key, _tokenizer_key(source), own_text_key),
    )
    engine = open_on_text(source, text, run)

    tokens = engine.samples.tokens
    from_files = len(tokens) - engine.samples.own_count
    inputs = model_key, digest_of(tokens), tokens.shape, options.seed, options.device
    return Session(engine, work, text.samples, inputs, command_for(tokens[:from_files]))


def open_to_score(source: Checkpoint, evaluation: Text, options: ExportOptions, disk: float) -> OnText:
    """Open the model for an export that is scored, but not calibrated."""
    run = RunOptions(
        options.workers.progress,
        options.seed,
        options.device,
        (Stage.SCORE,),
        spill=options.destination.parent,
        scored_files=len(options.requests),
        more_disk=disk + disk_to_score(source, options),
    )
    return open_on_text(source, evaluation, run)


def predict(
    session: Session, source: Checkpoint, menus: Menus, quantized: Collection[str], options: ExportOptions
) -> Prediction:
    """Predict the KL of each weight in each of its schemes, unless an earlier run has.

    If calibration needs the gradients of the `quantized` weights, the same backward pass takes them.
    """
    engine = session.engine
    takes_gradients = options.effort.feeds_rows and not isinstance(engine, GgufOnText)
    samples = len(engine.samples.tokens) if takes_gradients else session.samples
    folder = session.work.stage("analysis", session.inputs, menus, samples, takes_gradients and sorted(quantized))
    session.work.mark(folder, session.command)
    kept = KeptFiles(folder / "predictions")

    def run(watch: Any = None) -> None:
        progress = options.workers.progress
        predicted = predict_kl(
            engine,
            source,
            menus,
            samples=samples,
            seed=options.seed,
            will_calibrate=True,
            progress=progress,
            watch=watch,
        )
        kept.write(_PREDICTIONS, [json.dumps(predicted).encode()])
        kept.commit()

    gradients_folder = None
    if takes_gradients:
        from fewbits._calibration.gradients import GradientMoments

        assert not isinstance(engine, GgufOnText)
        gradients_folder = folder / "gradients"
        moments = GradientMoments(gradients_folder)
        if not moments.is_finished:
            run(partial(moments.watching, engine.stream, quantized))
            moments.finish()
    if _PREDICTIONS not in kept.names:
        run()
    expect({Stage.PREDICT: 0})

    losses = losses_from_kl(source, menus, json.loads((kept.folder / _PREDICTIONS).read_bytes()))
    # A plan states its KL without calibration, and llama.cpp's sensitivities already allow for that.
    return Prediction(losses._replace(is_kl=not isinstance(engine, GgufOnText)), gradients_folder)


def calibrate(
    session: Session,
    all_rungs: Sequence[Rung],
    unfinished: Sequence[Rung],
    gradients_folder: Path | None,
    options: ExportOptions,
) -> CalibrationResults:
    """Calibrate the unfinished rungs together. A ladder also gets its imatrix from that pass."""
    # The shared work goes by all the rungs, so that it still serves when some are finished.
    quantized = [rung for rung in all_rungs if not isinstance(rung.request, FloatType)]
    first = quantized[0].layout
    names = sorted({name for rung in quantized for name in rung.encodings})
    all_coarse = all(is_coarse(rung.encodings) for rung in quantized)
    imatrix_names = weights_in_imatrix(as_gguf(first).model) if options.is_ladder else []
    shared_key = (
        session.inputs,
        options.effort,
        _outlines_of(first.tensors),
        names,
        all_coarse,
        imatrix_names,
        bool(gradients_folder),
    )

    rungs = [rung for rung in unfinished if not isinstance(rung.request, FloatType)]
    keys = [(shared_key, rung.tag, rung.encodings, rung.layout.activations) for rung in rungs]
    shared_folder, *folders = session.work.stages("calibration", [shared_key, *keys])
    for folder in (shared_folder, *folders):
        session.work.mark(folder, session.command)
    shared = Shared(shared_folder, gradients_folder or shared_folder / "gradients", names, all_coarse, imatrix_names)
    jobs = [
        RungToCalibrate(rung.layout.tensors, rung.encodings, rung.encode, rung.layout.activations, folder)
        for rung, folder in zip(rungs, folders, strict=True)
    ]

    progress = options.workers.progress
    if isinstance(session.engine, GgufOnText):
        results = calibrate_gguf(session.engine, jobs, shared, options.effort, options.device, progress)
    else:
        from fewbits._calibration.loop import Calibration

        engine = session.engine._replace(stream=session.engine.stream.of(first.tensors))
        results = Calibration(engine, jobs, shared, options.effort).run(options.seed, progress)

    imatrix = None
    if options.is_ladder and options.text:
        squares = read_squares(KeptFiles(shared.original_folder))
        samples, seq_len = session.engine.samples.tokens.shape
        imatrix = imatrix_of(squares, as_gguf(first).model, options.text.public_label, samples, seq_len)
    tags = [rung.tag for rung in rungs]
    return CalibrationResults(dict(zip(tags, results, strict=True)), dict(zip(tags, folders, strict=True)), imatrix)


def _outlines_of(tensors: Checkpoint) -> list[object]:
    return [(tensor.name, tensor.shape, tensor.dtype) for tensor in tensors.tensors]


def _tokenizer_key(source: Checkpoint) -> list[str]:
    """A GGUF holds its tokenizer, which the model's key so covers."""
    if source.gguf is not None:
        return []
    assert source.folder is not None
    return checksums_of([source.folder / name for name in needed_files(source) if is_loader_file(name)])

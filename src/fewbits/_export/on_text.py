"""The stages of an export that run the model on its calibration text: sampling, predicting KL, and calibrating."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fewbits._calibration.in_llama_cpp import calibrate_gguf
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.model_files import needed_files
from fewbits._checkpoints.tensor import Encoder, Encoding
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.llama_cpp.process import installed_version
from fewbits._engines.opening import OnText, open_on_text
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._export.options import ExportOptions
from fewbits._export.resuming import ResumeFolder, checksums_of
from fewbits._export.scoring import disk_to_score
from fewbits._file_names import is_loader_file
from fewbits._planning import Plan
from fewbits._planning.candidates import Menus
from fewbits._planning.losses import Losses, losses_from_kl, predict_kl
from fewbits._planning.request import Budget
from fewbits._progress import Stage, expect
from fewbits._targets.layout import Layout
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


def start_session(
    source: Checkpoint, text: Text | OwnText, work: ResumeFolder, options: ExportOptions, expected_bytes: float
) -> Session:
    """Read every byte of the model to tell whether kept work is for it, and then sample the text or write it."""
    effort = options.effort
    # Kept work names places in llama.cpp's graph, which another version may build otherwise.
    runs_as = source.config if source.gguf is None else installed_version()
    model_key = runs_as, checksums_of(source.files)
    share_of_own_text = effort.own_text if isinstance(text, OwnText) else effort.added_text
    own_samples = round(text.samples * share_of_own_text)
    own_text_key = own_samples, text.seq_len, options.evaluation is None, options.seed, options.device
    request = options.request.schemes if isinstance(options.request, Plan) else options.request
    settings = request, options.kind.name, options.selection, effort, own_text_key

    def command_for(file_tokens: Any) -> object:
        return model_key, _digest_of(file_tokens), settings

    stages = [Stage.CALIBRATE, Stage.SCORE]
    if effort.feeds_rows and source.gguf is None:
        stages.insert(0, Stage.GRADIENTS)
    if isinstance(options.request, Budget):
        stages.insert(0, Stage.PREDICT)
    run = RunOptions(
        options.workers.progress,
        options.seed,
        options.device,
        tuple(stages),
        sweeps=1 + effort.refinements,
        own_samples=own_samples,
        evaluation=options.evaluation,
        spill=work.folder,
        # The disk must hold the export, and calibration's own copy of its weights.
        more_disk=2 * expected_bytes + disk_to_score(source, options),
        resumed_bytes=lambda file_tokens: work.bytes_marked_for(command_for(file_tokens)),
        own_text_folder=lambda: work.stage("own_text", model_key, _tokenizer_key(source), own_text_key),
    )
    engine = open_on_text(source, text, run)

    tokens = engine.samples.tokens
    from_files = len(tokens) - engine.samples.own_count
    inputs = model_key, _digest_of(tokens), tokens.shape, options.seed, options.device
    return Session(engine, work, text.samples, inputs, command_for(tokens[:from_files]))


def open_to_score(source: Checkpoint, evaluation: Text, options: ExportOptions, expected_bytes: float) -> OnText:
    """Open the model for an export that is scored, but not calibrated."""
    run = RunOptions(
        options.workers.progress,
        options.seed,
        options.device,
        (Stage.SCORE,),
        spill=options.destination.parent,
        more_disk=expected_bytes + disk_to_score(source, options),
    )
    return open_on_text(source, evaluation, run)


def predicted_losses(session: Session, source: Checkpoint, menus: Menus, options: ExportOptions) -> Losses:
    """Predict the KL of each weight in each of its schemes, unless an earlier run has."""
    kept = KeptFiles(session.work.stage("analysis", session.inputs, menus, session.samples) / "predictions")
    if _PREDICTIONS not in kept.names:
        predicted = predict_kl(
            session.engine,
            source,
            menus,
            samples=session.samples,
            seed=options.seed,
            will_calibrate=True,
            progress=options.workers.progress,
        )
        kept.write(_PREDICTIONS, [json.dumps(predicted).encode()])
        kept.commit()
    expect({Stage.PREDICT: 0})
    losses = losses_from_kl(menus, json.loads((kept.folder / _PREDICTIONS).read_bytes()))
    # A plan states its KL without calibration, and llama.cpp's sensitivities already allow for that.
    return losses._replace(is_kl=not isinstance(session.engine, GgufOnText))


def calibrate(
    session: Session, layout: Layout, encodings: Mapping[str, Encoding], encode: Encoder, options: ExportOptions
) -> Checkpoint:
    """Return the layout's tensors, with those that calibration has rounded or rescaled in their places."""
    outlines = [(tensor.name, tensor.shape, tensor.dtype) for tensor in layout.tensors.tensors]
    folder = session.work.stage("calibration", session.inputs, options.effort, outlines, encodings, layout.activations)
    session.work.mark(folder, session.command)
    if isinstance(session.engine, GgufOnText):
        progress = options.workers.progress
        return calibrate_gguf(
            session.engine, layout.tensors, encodings, options.effort, options.device, folder, progress
        )

    from fewbits._calibration.loop import Calibration

    engine = session.engine._replace(stream=session.engine.stream.of(layout.tensors))
    calibration = Calibration(engine, encodings, encode, layout.activations, options.effort, folder)
    return calibration.run(options.seed, options.workers.progress)


def _digest_of(tokens: Any) -> str:
    return hashlib.sha256(np.asarray(tokens).tobytes()).hexdigest()


def _tokenizer_key(source: Checkpoint) -> list[str]:
    """A GGUF holds its tokenizer, which the model's key so covers."""
    if source.gguf is not None:
        return []
    assert source.folder is not None
    return checksums_of([source.folder / name for name in needed_files(source) if is_loader_file(name)])

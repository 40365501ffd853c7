"""The stage of an export in which llama.cpp's converter writes what fewbits cannot: a family's GGUF, or a projector."""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fewbits._architectures import Role
from fewbits._checkpoints import Checkpoint, timing
from fewbits._checkpoints.files.gguf.header import read_header
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.model_card import read_card
from fewbits._engines.llama_cpp.architectures import check_architecture_is_known
from fewbits._engines.llama_cpp.opening import check_gguf_engine
from fewbits._engines.llama_cpp.process import in_llama_cpp
from fewbits._export import staging
from fewbits._export.context import check_context_suits
from fewbits._export.converter.checkout import Converter, Job
from fewbits._export.converter.view import View, view_of
from fewbits._export.loading import why_not_loaded
from fewbits._export.options import ExportOptions
from fewbits._export.resuming import ResumeFolder, checksums_of
from fewbits._file_names import SENTENCE_MODULES
from fewbits._files import read_json
from fewbits._formats import FloatType
from fewbits._planning import Plan
from fewbits._progress import LOG, LONG, Stage, begin, expect
from fewbits._targets.gguf import hub_names
from fewbits._targets.gguf.memory_from_keys import ARCHITECTURES
from fewbits._targets.gguf.needs_converter import NeedsConverterError, check_family_is_ours, commands_for_converter
from fewbits._targets.model import TargetModel
from fewbits._targets.opening import model_for
from fewbits._words import size_in_words

_MODEL = "model.gguf"
_PROJECTOR = "mmproj.gguf"
#: The converter's names for the floats that a GGUF holds.
_FLOAT_TYPES = {"bfloat16": "bf16", "float16": "f16"}
#: A section of config.json that describes a tower.
_TOWER_SECTION = re.compile(r"\w*(vision|visual|audio|whisper)\w*")
#: Importing torch and transformers, and reading a tokenizer.
_STARTING_SECONDS = 8


class Converted(NamedTuple):
    """The model to quantize, and the converter's file of its projector."""

    model: TargetModel
    is_by_converter: bool
    projector: Path | None
    notes: list[str]
    #: The name that the projector gets in the output.
    projector_name: str = ""


@contextmanager
def converted(source: Checkpoint, work: ResumeFolder | None, options: ExportOptions) -> Iterator[Converted]:
    """The converter's files last as long as this context, or as the `work` of a run that is cut off."""
    own_model = _own_model(source, options)
    wants_projector = _wants_projector(source, options)
    if own_model is not None and not (wants_projector and options.converter):
        yield Converted(own_model, False, None, [_how_to_get_a_projector()] if wants_projector else [])
        return

    if own_model is None:
        check_can_convert(source, options)
        _check_plan_suits(source, options)
        if options.context is not None:
            _try_converter(source, options)
    if wants_projector:
        _check_can_write_projector(options)
    with ExitStack() as afterwards:
        job = _job_for(source, options, writes_model=own_model is None)
        if work is None:
            folder = afterwards.enter_context(staging.conversion_folder(options.destination))
            with view_of(source, options.private) as view:
                _convert(source, view, job, folder, options)
        else:
            folder = _kept_conversion(source, job, work, options)

        projector = folder / _PROJECTOR if (folder / _PROJECTOR).exists() else None
        name = _projector_name(source, job, options)
        notes = [_on_projector(projector, name, job)] if wants_projector else []
        if own_model is None:
            model = model_for(
                _read_converted(folder / _MODEL, source, job), options.kind, options.output_for(options.requests[0])
            )
            yield Converted(model, True, projector, notes, name)
        else:
            yield Converted(own_model, False, projector, notes, name)


def needs_converter(source: Checkpoint, options: ExportOptions) -> bool:
    """Tell from its config. If it needs one and none was named, refuse it."""
    if source.gguf is not None or not options.kind.takes_gguf:
        return False
    try:
        check_family_is_ours(source)
    except NeedsConverterError:
        if options.converter is None:
            raise
        return True
    return False


def check_can_convert(source: Checkpoint, options: ExportOptions) -> None:
    _converter(options).check_is_there()
    if options.runs_model:
        check_gguf_engine(calibrates=options.text is not None)


def check_before_download(outline: Checkpoint, weight_bytes: int, options: ExportOptions) -> None:
    if options.converter is None:
        return
    if _wants_projector(outline, options):
        _check_can_write_projector(options)
    if not needs_converter(outline, options):
        return
    staging.check_room(options.destination, weight_bytes, "the converted model")
    _try_converter(outline, options)


def _try_converter(source: Checkpoint, options: ExportOptions) -> None:
    """Have it write only the keys and the tokenizer, for which it needs no weights, and refuse what those show."""
    with view_of(source, options.private) as view, tempfile.TemporaryDirectory() as temporary:
        vocabulary = Path(temporary, _MODEL)
        _converter(options).run(source.label, view, Job(model=_MODEL, is_trial=True), vocabulary.parent)
        if not vocabulary.exists():
            return
        needs_llama_cpp = options.runs_model
        if options.context is not None:
            metadata = read_header(vocabulary, source.label).metadata
            check_context_suits(metadata, source.label, options.context)
            needs_llama_cpp |= metadata["general.architecture"] not in ARCHITECTURES
        if needs_llama_cpp:
            in_llama_cpp(source.label, partial(check_architecture_is_known, vocabulary, source.label))


def _own_model(source: Checkpoint, options: ExportOptions) -> TargetModel | None:
    """Return None if it is for the converter."""
    if needs_converter(source, options):
        return None
    try:
        return model_for(source, options.kind, options.output_for(options.requests[0]), private=options.private)
    except NeedsConverterError:  # For its tokenizer.
        if options.converter is None:
            raise
        return None


def _converter(options: ExportOptions) -> Converter:
    assert options.converter is not None
    return options.converter


def _wants_projector(source: Checkpoint, options: ExportOptions) -> bool:
    if source.gguf is not None or not options.kind.takes_gguf or not options.writes_projector:
        return False
    if any(source.architecture.role(name) is Role.VISION for name in source):
        return True
    knows_its_tensors = source.architecture.gguf is not None and len(source) > 0
    sections = [key for key, value in source.config.items() if isinstance(value, dict)]
    return not knows_its_tensors and any(map(_TOWER_SECTION.fullmatch, sections))


def _check_can_write_projector(options: ExportOptions) -> None:
    _converter(options).check_is_there()
    if not options.is_ladder:
        staging.vacant(options.projector_path, is_folder=False)


def _projector_name(source: Checkpoint, job: Job, options: ExportOptions) -> str:
    if options.is_ladder:
        return hub_names.projector_name(hub_names.base_name(source), job.float_type)
    return options.projector_path.name


def _check_plan_suits(source: Checkpoint, options: ExportOptions) -> None:
    request = options.requests[0]
    if isinstance(request, Plan) and all(name in source for name in request.schemes):
        raise ValueError(
            f"the plan names the tensors of {source.label}, and llama.cpp's converter gives them other names and "
            "shapes. Use --size or --bits, or make the plan for the file that -f BF16 writes."
        )


def _job_for(source: Checkpoint, options: ExportOptions, *, writes_model: bool) -> Job:
    architecture = source.architecture
    return Job(
        model=_MODEL if writes_model else None,
        projector=_PROJECTOR if _wants_projector(source, options) else None,
        float_type=_float_type_of(source),
        has_draft=any(architecture.is_in_draft(name) or architecture.role(name) is Role.DRAFT for name in source),
    )


def _float_type_of(source: Checkpoint) -> str:
    """Choose the narrowest that holds every matrix. The converter keeps vectors, routers and the like in float32."""
    decoded = set(source.decoded)
    dtypes = set()
    for tensor in source.tensors:
        role = source.architecture.role(tensor.name)
        is_matrix = role is Role.EXPERT or (len(tensor.shape) == 2 and tensor.name.endswith(".weight"))
        is_stored_as_floats = tensor.name not in decoded and tensor.dtype in (*_FLOAT_TYPES, "float32", "float64")
        if is_matrix and is_stored_as_floats and role not in (Role.ROUTER, Role.NORM, Role.BUFFER):
            dtypes.add(tensor.dtype)
    return _FLOAT_TYPES.get(dtypes.pop(), "f32") if len(dtypes) == 1 else "f32"


def _kept_conversion(source: Checkpoint, job: Job, work: ResumeFolder, options: ExportOptions) -> Path:
    """Convert into the resume folder, unless an earlier run has. Return the folder that has the files."""
    with view_of(source, options.private) as view:
        files = sorted(path for path in view.folder.rglob("*") if path.is_file())
        names = [path.relative_to(view.folder.parent).as_posix() for path in files]
        inputs = job, names, checksums_of([*files, *_converter(options).source_files()])
        kept = KeptFiles(work.stage("conversion", inputs) / "files")
        if not kept.names:
            _convert(source, view, job, kept.folder, options)
            for path in sorted(kept.folder.glob("*.gguf")):
                kept.add(path.name)
            if kept.names:
                kept.commit()
    return kept.folder


def _convert(source: Checkpoint, view: View, job: Job, folder: Path, options: ExportOptions) -> None:
    tensors = [each for each in source.tensors if job.model or source.architecture.role(each.name) is Role.VISION]
    values = sum(math.prod(tensor.shape) for tensor in tensors)
    nbytes = values * (4 if job.float_type == "f32" else 2)
    least_export = _least_export_bytes(values, options) if job.model else 0
    staging.check_room(options.destination, nbytes + least_export, "converting it, with the export,")

    seconds = _STARTING_SECONDS + timing.seconds_to_read(tensors) + timing.seconds_to_write(nbytes, folder)
    expect({Stage.CONVERT: seconds})
    begin(Stage.CONVERT)
    if seconds >= LONG:
        LOG.info(f"llama.cpp's converter first writes about {size_in_words(nbytes)}, which are removed at the end.")

    def report_progress() -> None:
        options.workers.progress(min(staging.bytes_in_folder(folder), nbytes), nbytes)

    _converter(options).run(source.label, view, job, folder, report_progress)


def _least_export_bytes(values: int, options: ExportOptions) -> int:
    """Its true size is known only once the converter has run, and is checked then."""
    bits = sum(16 if isinstance(request, FloatType) else 2 for request in options.requests)
    return values * bits // 8


def _read_converted(path: Path, source: Checkpoint, job: Job) -> Checkpoint:
    """It goes by the name and revision of the user's model."""
    checkpoint = read_gguf(path, source.label)
    _check_has_dense_modules(checkpoint, source)
    if cause := why_not_loaded(checkpoint):
        raise ValueError(
            f"the converter's file is of no use: {cause.removesuffix('.')}. If it is for a newer llama.cpp, run the "
            "converter yourself, and quantize its file."
        )
    notes = [*source.notes, *read_card(source).notes]
    notes.append(f"llama.cpp's converter first made a GGUF of it, in {job.float_type.upper()}.")
    if source.is_quantized and not checkpoint.is_quantized:
        notes.append("The source is already quantized, so two errors add up. Use the original model if there is one.")
    return replace(checkpoint, revision=source.revision, notes=notes)


def _check_has_dense_modules(checkpoint: Checkpoint, source: Checkpoint) -> None:
    """For most families the converter drops sentence-transformers' last layers without a word."""
    assert source.folder is not None
    path = source.folder / SENTENCE_MODULES
    modules = read_json(path) if path.is_file() else None
    if not isinstance(modules, list):
        return
    wanted = [module for module in modules if isinstance(module, dict) and str(module.get("type")).endswith(".Dense")]
    if wanted and not any(name.startswith("dense_") for name in checkpoint):
        raise ValueError(
            f"llama.cpp would give other embeddings without the module Dense of {SENTENCE_MODULES}, which it lacks "
            "for this family. Use --target compressed-tensors."
        )


def _on_projector(projector: Path | None, name: str, job: Job) -> str:
    if projector is None:
        return "The vision or audio tower is left out: llama.cpp's converter makes no projector of it."
    size = size_in_words(projector.stat().st_size)
    return (
        f"Its projector is {name}: {size} more, in {job.float_type.upper()}, as llama.cpp's "
        "converter wrote it. It was not checked in a runtime."
    )


def _how_to_get_a_projector() -> str:
    commands, folder = commands_for_converter()
    return (
        "The vision tower is left out: llama.cpp reads it from a projector, which its converter writes. "
        f"For that, add --llama-cpp {folder}, after: {commands}"
    )

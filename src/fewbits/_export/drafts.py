"""An export before any value is rounded: which tensors it has, in which encodings, and in which files."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fewbits._analysis.weights import Options
from fewbits._architectures import Role
from fewbits._architectures.inspection import inspected
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.hub import is_hub_id
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.runtime_rounding import RuntimeRounding
from fewbits._checkpoints.selection import natural_order
from fewbits._checkpoints.tensor import Encoder, Encoding
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._export.assignment import Assignment, assign
from fewbits._export.source import open_for_export
from fewbits._formats import FloatType, Scheme
from fewbits._planning import Plan
from fewbits._planning.activations import ActivationOptions
from fewbits._planning.globs import resolved_globs
from fewbits._progress import Stage, begin
from fewbits._targets import contents
from fewbits._targets.encodings import encodings_for
from fewbits._targets.target import Output, Target
from fewbits._text.names import Name

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix


class Draft(NamedTuple):
    assignment: Assignment
    #: The tensors that the runtime wants, and the encodings of those to quantize, by their names there.
    arranged: Checkpoint
    encodings: Mapping[str, Encoding]
    #: Makes those again, for weights whose largest magnitudes have changed.
    encode: Encoder
    rounding: RuntimeRounding
    file_sizes: dict[str, int]

    @property
    def nbytes(self) -> int:
        return sum(self.file_sizes.values())

    def converted(self, checkpoint: Checkpoint | None = None) -> Checkpoint:
        """`arranged`, or a calibrated form of it: in the order of the file, and quantized as it is read."""
        tensors = sorted((checkpoint or self.arranged).tensors, key=natural_order)
        return Checkpoint(self.arranged.label, [quantized(each, self.encodings.get(each.name)) for each in tensors])


class Drafter:
    """Opens a model for one target. The writer is left ready for the last draft that was made."""

    def __init__(
        self,
        source: Any,
        kind: type[Target],
        output: Output,
        options: Options,
        asked: ActivationOptions,
        *,
        calibrates: bool,
        private: Iterable[Name] = (),
    ) -> None:
        if kind.is_folder and isinstance(source, str) and _is_gguf_on_hub(source):
            raise _no_folder_from_gguf(source, kind)
        checkpoint = open_for_export(source, kind, private, calibrates=calibrates)
        if checkpoint.gguf is not None and not kind.copies_codes_of(checkpoint):
            raise _no_folder_from_gguf(checkpoint.label, kind)
        #: The bytes of a source that is already quantized.
        self.quantized_bytes = sum(file.stat().st_size for file in checkpoint.files) * checkpoint.is_quantized
        if checkpoint.is_quantized and kind.copies_codes_of(checkpoint):
            checkpoint.notes.append(
                "The source is already quantized. Tensors of the wanted type were copied. The others were decoded and "
                "quantized again, so the two errors add up: use the original model if there is one."
            )
        else:
            checkpoint = as_unquantized(checkpoint)
        self.source = checkpoint
        architecture = inspected(checkpoint.architecture, checkpoint.config, checkpoint)
        include, exclude = resolved_globs(checkpoint.shapes, architecture, options.include, options.exclude)
        options = options._replace(include=include, exclude=exclude)
        self.target, self.asked = kind(architecture, rounds_inputs=bool(asked.input_schemes)), asked
        self.writer, self.options, self.calibrates = self.target.writer(checkpoint, output), options, calibrates
        self._imatrix: Imatrix | None = output.imatrix
        self._largest: dict[str, float] = {}
        self.importance, self.notes = self._imatrix.for_tensors(checkpoint, checkpoint) if self._imatrix else ({}, [])

    def draft(self, wanted: Scheme | FloatType | Plan) -> Draft:
        options, writer = self.options, self.writer
        assignment = assign(self.source, wanted, self.target, options.include, options.exclude, self.asked.activations)
        sites = self.asked.sites(self.source, assignment.schemes, self.target)
        arranged, schemes = writer.arrange(assignment.schemes, assignment.dtypes, sites)
        encode = partial(
            encodings_for,
            schemes,
            target=self.target,
            holds_tensor_scale=writer.holds_tensor_scale,
            importance=self._imatrix.for_tensors(arranged, self.source)[0] if self._imatrix else {},
            seed=options.seed,
            device=options.device,
            calibrating=self.calibrates,
        )
        draft = Draft(assignment, arranged, encode(self.largest_magnitudes(arranged)), encode, writer.rounding, {})
        return draft._replace(file_sizes=writer.file_sizes(draft.converted()))

    def largest_magnitudes(self, checkpoint: Checkpoint) -> dict[str, float]:
        """Refuses NaN and infinity, except in buffers: a stored attention mask may hold minus infinity."""
        names = [name for name in checkpoint if self.target.architecture.role(name) is not Role.BUFFER]
        if new := [name for name in names if name not in self._largest]:
            begin(Stage.SCAN)
            found = self.options.workers.run(contents.largest_magnitude, [checkpoint], [((name,),) for name in new])
            self._largest.update(zip(new, found, strict=True))
        return {name: self._largest[name] for name in names}


def _is_gguf_on_hub(source: str) -> bool:
    """Its name tells, so it need not be downloaded."""
    name = source.partition("@")[0]
    return name.endswith(".gguf") and name.count("/") > 1 and is_hub_id(source)


def _no_folder_from_gguf(label: str, kind: type[Target]) -> ValueError:
    return ValueError(
        f"{label} is a GGUF, and {kind.runtimes} know neither its tensors' names nor its settings. "
        f"Give an output that ends in .gguf, or for {kind.name} the original model's folder."
    )

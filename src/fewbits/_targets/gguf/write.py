"""Writing a GGUF, whole or split."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import GGUF_FILE, Architecture, Role
from fewbits._architectures.gguf_tensor_scales import applies_tensor_scale
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf import blocks
from fewbits._checkpoints.files.gguf.gathering import gathered
from fewbits._checkpoints.files.gguf.header import MAGIC, Place, type_bytes
from fewbits._checkpoints.files.gguf.placement import Placement, is_flat, permuted
from fewbits._checkpoints.files.gguf.read import PLAIN_TYPES, read_gguf, scale_name
from fewbits._checkpoints.matrices import matrices_of
from fewbits._checkpoints.quantizing import converted
from fewbits._checkpoints.runtime_rounding import RuntimeRounding
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import FORMATS, FloatType, Scheme
from fewbits._ops import Quantized
from fewbits._ops.quantized import stored_bytes
from fewbits._targets.contents import Run, Slot, VerificationError
from fewbits._targets.gguf.files import File, check_name, files_for
from fewbits._targets.gguf.nvfp4 import check_needs_no_tensor_scale
from fewbits._targets.gguf.origin import provenance_keys
from fewbits._targets.gguf.originals import Originals
from fewbits._targets.gguf.presets import FALLBACKS, preset_formats
from fewbits._targets.gguf.public_keys import without_local_paths
from fewbits._targets.gguf.serving import serving_for
from fewbits._targets.gguf.sources import from_gguf, from_transformers
from fewbits._targets.provenance import Figures
from fewbits._targets.target import Loading, Output
from fewbits._words import counted

Value = TypeVar("Value")

_TYPE_OF_DTYPE = {dtype: type_name for type_name, dtype in PLAIN_TYPES.items()}


class GgufWriter:
    def __init__(self, source: Checkpoint, architecture: Architecture, output: Output) -> None:
        """Refuses whatever llama.cpp would not run as the source means."""
        check_name(output.name)
        self.source = source
        self.architecture = architecture
        self.output = output
        self.model = from_transformers(source, architecture) if source.gguf is None else from_gguf(source)
        self.keys = without_local_paths(self.model.keys, self.model.metadata)
        self.originals = Originals(source)
        self.notes = [*self.model.notes]
        self.files: list[File] = []
        #: The shapes and types of the tensors in those files.
        self._tensors: tuple[dict[str, tuple[int, ...]], dict[str, str]] = {}, {}
        self.rounding: RuntimeRounding = {}
        self.serving = serving_for(self.model.metadata)
        for tensor in self.model.matrices.tensors if source.gguf is None else ():
            if tensor.dtype not in ("float32", "float16", "bfloat16"):
                raise ValueError(
                    f"{tensor.name} has the dtype {tensor.dtype}; gguf takes float32, float16 and bfloat16"
                )

    def writes(self, name: str) -> bool:
        """Not buffers, a vision tower, or a copy of a tied head."""
        return self._matrices_of(name)[0] in self.model.matrices

    def arrange(
        self, schemes: Mapping[str, Scheme], dtypes: Mapping[str, FloatType], rounding: RuntimeRounding
    ) -> tuple[Checkpoint, dict[str, Scheme]]:
        matrices, placements = self.model.matrices, self.model.placements
        schemes = self._by_matrix(schemes)
        stacks: dict[str, set[bool]] = {}
        for name in matrices:
            stacks.setdefault(placements[name].parts[0].name, set()).add(name in schemes)
        if partly := [stack for stack, kinds in stacks.items() if len(kinds) > 1]:
            raise ValueError(f"a layer's experts are one tensor, {partly[0]}, so all must be quantized, or none")
        # A tensor that has its type already is taken as it is.
        schemes = {name: each for name, each in schemes.items() if _type_of(each) != self.originals.type_of(name)}
        for name, scheme in schemes.items():
            if scheme.format.has_tensor_scale and not self.holds_tensor_scale(name):
                self._check_unscaled(name)
        decoded = frozenset(name for name in schemes if matrices[name].encoding)
        return converted(matrices.view(_without_codes, decoded), self._by_matrix(dtypes)), schemes

    def holds_tensor_scale(self, name: str) -> bool:
        part, *others = self.model.placements[name].parts
        if others or scale_name(part.name) in self.model.shapes:
            return False
        return applies_tensor_scale(self.model.metadata["general.architecture"], part.name, self.model.shapes)

    def nbytes(self, tensor: Tensor) -> int:
        parts = self.model.placements[tensor.name].parts
        copies = sum((len(part.rows),) == tensor.shape[:1] for part in parts)
        if tensor.encoding is not None:
            return stored_bytes(tensor.shape, 1, tensor.encoding.scheme) * max(1, copies)
        return type_bytes(tensor.shape, self._type_of(tensor)) * max(1, copies)

    def file_sizes(self, checkpoint: Checkpoint) -> dict[str, int]:
        return {file.name: file.size for file in self._files(*self._contents(checkpoint)[:2])}

    def preset_size(self, preset: str, names: Collection[str]) -> int:
        shapes, types, _ = self._contents(self.model.matrices)
        quantized = {
            p.name for name in self._by_matrix(dict.fromkeys(names)) for p in self.model.placements[name].parts
        }
        for name, format in preset_formats(preset, quantized, self.model.metadata).items():
            format = FALLBACKS.get(format, format) if shapes[name][-1] % 256 else format
            types[name] = "F16" if shapes[name][-1] % int(FORMATS[format].block) else blocks.TYPE_NAMES[format]
        return sum(file.size for file in self._files(shapes, types))

    def dry_run_load(self, checkpoint: Checkpoint) -> None:
        """llama.cpp is no dependency, so its loader's rules are in `sources`."""

    def lay_out(self, checkpoint: Checkpoint, folder: Path) -> dict[str, Slot]:
        shapes, types, computed = self._contents(checkpoint)
        files, places = self._files(shapes, types), dict[str, Place]()
        for name, header, own, size in files:
            places |= {n: at._replace(path=folder / name, offset=len(header) + at.offset) for n, at in own.items()}
            with (folder / name).open("wb") as file:
                file.write(header)
                file.truncate(size)
                for tensor in own.keys() & computed.keys():
                    file.seek(places[tensor].offset)
                    file.write(computed[tensor].astype("<f4").tobytes())
        self.files, self._tensors = files, (shapes, types)
        if oversized := [file for file in files if file.size > (self.output.shard_bytes or math.inf)]:
            self.notes.append(
                f"The shard size is exceeded in {counted(len(oversized), 'file')}: no tensor or vocabulary can be cut."
            )
        return {tensor.name: self._slot(tensor, places) for tensor in checkpoint.tensors}

    def read(self, folder: Path) -> Checkpoint:
        wanted = {name: (self.model.matrices[name].shape, each) for name, each in self.model.placements.items()}
        written = read_gguf(folder / self.files[0].name, "the export", True)
        return gathered(written, wanted) if self.source.gguf is None else written

    def check_loading(self, folder: Path) -> Loading:
        return Loading(False, "fewbits does not run llama.cpp")

    def complete(self, folder: Path, recipe: str, figures: Figures) -> None:
        files = files_for(self.output, self.keys | provenance_keys(recipe, figures), *self._tensors)
        for before, after in reversed([*zip(self.files, files, strict=True)]):
            if (len(before.header), before.places) != (len(after.header), after.places):
                raise VerificationError(f"the keys of {after.name} do not fit in the room that was left for them")
            with (folder / after.name).open("r+b") as file:
                file.write(MAGIC + after.header[len(MAGIC) :])

    def _check_unscaled(self, name: str) -> None:
        if (scale := scale_name(name)) in self.model.shapes:
            raise ValueError(f"{name} cannot be nvfp4: the model has its own {scale}. Use iq4_nl, of the same size.")
        check_needs_no_tensor_scale(self.model.matrices[name], self.model.metadata["general.architecture"])

    def _by_matrix(self, by_source: Mapping[str, Value]) -> dict[str, Value]:
        return {part: by_source[name] for name in by_source if self.writes(name) for part in self._matrices_of(name)}

    def _matrices_of(self, name: str) -> list[str]:
        return matrices_of(self.source[name], self.architecture) if self.source.gguf is None else [name]

    def _type_of(self, tensor: Tensor) -> str:
        if tensor.encoding is not None:
            return _type_of(tensor.encoding.scheme)
        if self.originals.is_copied(tensor):
            return str(self.originals.type_of(tensor.name))
        name = self.model.placements[tensor.name].parts[0].name
        # What llama.cpp adds or multiplies elementwise must be float32, and it keeps routers so.
        is_small = is_flat(name, tensor.shape) or GGUF_FILE.role(name) in (Role.ROUTER, Role.OTHER)
        return "F32" if is_small and self.source.gguf is None else _TYPE_OF_DTYPE[tensor.dtype]

    def _contents(
        self, checkpoint: Checkpoint
    ) -> tuple[dict[str, tuple[int, ...]], dict[str, str], dict[str, NDArray[Any]]]:
        """The shape and type of each of the file's tensors, and the values of those that no slot fills."""
        shapes, computed = {**self.model.shapes}, {**self.model.computed}
        types = dict.fromkeys(computed, "F32")
        for tensor in checkpoint.tensors:
            for part in self.model.placements[tensor.name].parts:
                if types.setdefault(part.name, self._type_of(tensor)) != self._type_of(tensor):
                    raise ValueError(f"a layer's experts are one tensor, {part.name}, so they need one type")
            if tensor.encoding and tensor.encoding.tensor_scale is not None and self.holds_tensor_scale(tensor.name):
                # A stack has a scale for each expert. This tensor is one of those, or all.
                *stack, rows, _ = shapes[part.name]
                scales = computed.setdefault(scale_name(part.name), np.ones(math.prod(stack)))
                scales[part.first // rows : (part.first + len(part.rows)) // rows] = tensor.encoding.tensor_scale
            if self._type_of(tensor) == self.originals.type_of(tensor.name):
                computed |= self.originals.scales_of(tensor.name)
        shapes |= {name: values.shape for name, values in computed.items()}
        return shapes, types | dict.fromkeys(computed, "F32"), computed

    def _files(self, shapes: Mapping[str, tuple[int, ...]], types: Mapping[str, str]) -> list[File]:
        return files_for(self.output, self.keys | provenance_keys("", {}), shapes, types)

    def _slot(self, tensor: Tensor, places: Mapping[str, Place]) -> Slot:
        placement = self.model.placements[tensor.name]
        flat = is_flat(tensor.name, tensor.shape) and tensor.encoding is None
        runs = []
        for part in placement.parts:
            path, offset, _, type_name = places[part.name]
            first = type_bytes((part.first,) if flat else (part.first, tensor.shape[-1]), type_name)
            runs.append(Run(str(path), offset + first, part.rows if len(placement.parts) > 1 else None))
        to_bytes = partial(_to_bytes, placement, flat and len(runs) > 1, type_name == "F32")
        is_exact = (placement.offset, placement.factor) == (0, 1)
        original = self.originals.bytes_of(tensor.name) if self.originals.is_copied(tensor) else None
        return Slot(runs, to_bytes, None if flat else placement.head or 1, is_exact, original=original)


def _type_of(scheme: Scheme) -> str:
    return blocks.TYPE_NAMES[scheme.format.name]


def _without_codes(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    return [t._replace(encoding=None, read_codes=None) if t.name in names else t for t in checkpoint.tensors]


def _to_bytes(placement: Placement, flattens: bool, widens: bool, rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Quantized):
        data: NDArray[Any] = blocks.to_records(rows)
    else:
        data = rows.converted(np.float32) if widens else rows.data
    if (placement.offset, placement.factor) != (0, 1):
        data = (data + np.float32(placement.offset)) * np.float32(placement.factor)
    return [permuted(data.reshape(-1) if flattens else data, placement.head, to_gguf=True)] * len(placement.parts)

"""A model as llama.cpp wants it: its keys, and the place of each tensor."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import GGUF_FILE, Role
from fewbits._architectures.gguf_tensor_scales import applies_tensor_scale
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf import blocks
from fewbits._checkpoints.files.gguf.placement import is_flat
from fewbits._checkpoints.files.gguf.read import PLAIN_TYPES, scale_name
from fewbits._checkpoints.matrices import matrices_of
from fewbits._checkpoints.quantizing import converted
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import FloatType, Scheme
from fewbits._targets.gguf.files import File, check_name, files_for
from fewbits._targets.gguf.layout import GgufLayout
from fewbits._targets.gguf.nvfp4 import check_needs_no_tensor_scale
from fewbits._targets.gguf.origin import provenance_keys
from fewbits._targets.gguf.originals import Originals
from fewbits._targets.gguf.presets import tensor_types
from fewbits._targets.gguf.public_keys import without_local_paths
from fewbits._targets.gguf.serving import serving_for
from fewbits._targets.gguf.sources import from_gguf, from_transformers
from fewbits._targets.layout import Assignment
from fewbits._targets.model import PresetSize, TargetModel
from fewbits._targets.provenance import Figures
from fewbits._targets.target import Output, Target

Value = TypeVar("Value")

_TYPE_OF_DTYPE = {dtype: type_name for type_name, dtype in PLAIN_TYPES.items()}
_SOURCE_DTYPES = ("float32", "float16", "bfloat16")


class FileTensors(NamedTuple):
    """The tensors of a GGUF, by llama.cpp's names."""

    shapes: dict[str, tuple[int, ...]]
    types: dict[str, str]
    #: The values of those that do not come from a matrix: tensor scales, and tables made from the config.
    computed: dict[str, NDArray[Any]]


class GgufModel(TargetModel):
    def __init__(self, source: Checkpoint, target: Target, output: Output) -> None:
        """Refuse whatever llama.cpp would not run as the source means."""
        super().__init__(source, target)
        check_name(output.name)
        self.output = output
        if source.gguf is None:
            self.conversion = from_transformers(source, target.architecture)
            _check_dtypes(self.conversion.matrices)
        else:
            self.conversion = from_gguf(source)
        self.matrices = self.conversion.matrices
        self.placements = self.conversion.placements
        self.originals = Originals(source)
        self._keys = without_local_paths(self.conversion.keys, self.conversion.metadata)
        self._family = self.conversion.metadata["general.architecture"]

    def matrices_of(self, name: str) -> list[str]:
        is_converted = self.source.gguf is None
        names = matrices_of(self.source[name], self.target.architecture) if is_converted else [name]
        return [matrix for matrix in names if matrix in self.matrices]

    def names_in_target(self, name: str) -> list[str]:
        parts = (part for matrix in self.matrices_of(name) for part in self.placements[matrix].parts)
        return list(dict.fromkeys(part.name for part in parts))

    def writes(self, name: str) -> bool:
        """It leaves out buffers, a vision tower, and a copy of a tied head."""
        return bool(self.matrices_of(name))

    def layout(self, assignment: Assignment) -> GgufLayout:
        schemes = self._by_matrix(assignment.schemes)
        self._check_stacks_are_whole(schemes)
        # A tensor that has its type already is taken as it is.
        schemes = {name: each for name, each in schemes.items() if _type_name(each) != self.originals.type_of(name)}

        scaled = [name for name, scheme in schemes.items() if scheme.format.has_tensor_scale]
        unscaled = [name for name in scaled if not self._holds_tensor_scale(name)]
        for name in unscaled:
            self._check_needs_no_tensor_scale(name)

        requantized = frozenset(name for name in schemes if self.matrices[name].encoding)
        tensors = self.matrices.view(_without_codes, requantized)
        layout = GgufLayout(
            model=self,
            tensors=converted(tensors, self._by_matrix(assignment.dtypes)),
            schemes=schemes,
            without_tensor_scale=frozenset(unscaled),
            notes=tuple(self.conversion.notes),
            serving=serving_for(self.conversion.metadata),
        )
        return layout.with_files(exponents={})

    def preset_size(
        self, preset: str, names: Collection[str], pinned: Mapping[str, Scheme | FloatType], *, calibrates: bool
    ) -> PresetSize:
        tensors = self.file_tensors(self.matrices)
        # Text serves as an imatrix does, and with one of those llama-quantize spends fewer bits on some tensors.
        has_imatrix = calibrates or self.output.imatrix is not None
        types = tensor_types(preset, tensors.shapes, self.conversion.metadata, has_imatrix=has_imatrix)
        for name, pin in pinned.items():
            type_name = _type_name(pin) if isinstance(pin, Scheme) else _TYPE_OF_DTYPE[pin.name]
            types |= dict.fromkeys(self.names_in_target(name), type_name.lower())
        quantized = {part for name in names for part in self.names_in_target(name) if part in types}
        for name in quantized:
            tensors.types[name] = types[name].upper()
        nbytes = sum(file.size for file in self.files(tensors, "", {}))
        return PresetSize(nbytes, frozenset(types[name] for name in quantized))

    def type_of(self, tensor: Tensor) -> str:
        """Return the ggml type in which one of the matrices, quantized or not, is written."""
        if tensor.encoding is not None:
            return _type_name(tensor.encoding.scheme)
        if self.originals.is_copied(tensor):
            return str(self.originals.type_of(tensor.name))
        name = self.placements[tensor.name].parts[0].name
        # What llama.cpp adds or multiplies elementwise must be float32, and it keeps routers so.
        is_small = is_flat(name, tensor.shape) or GGUF_FILE.role(name) in (Role.ROUTER, Role.OTHER)
        return "F32" if is_small and self.source.gguf is None else _TYPE_OF_DTYPE[tensor.dtype]

    def file_tensors(self, weights: Checkpoint) -> FileTensors:
        """Describe the tensors of a GGUF that holds these matrices."""
        computed = dict(self.conversion.computed)
        types: dict[str, str] = {}
        for tensor in weights.tensors:
            type_name = self.type_of(tensor)
            for part in self.placements[tensor.name].parts:
                if types.setdefault(part.name, type_name) != type_name:
                    raise ValueError(f"a layer's experts are one tensor, {part.name}, so they need one type")
            self._add_tensor_scale(tensor, computed)
            if type_name == self.originals.type_of(tensor.name):
                computed |= self.originals.scales_of(tensor.name)
        shapes = self.conversion.shapes | {name: values.shape for name, values in computed.items()}
        return FileTensors(shapes, types | dict.fromkeys(computed, "F32"), computed)

    def files(self, tensors: FileTensors, recipe: str, figures: Figures) -> list[File]:
        """Make the headers. Their sizes depend on neither the recipe nor the figures."""
        keys = self._keys | provenance_keys(recipe, figures)
        return files_for(self.output, keys, tensors.shapes, tensors.types)

    def _add_tensor_scale(self, tensor: Tensor, computed: dict[str, NDArray[Any]]) -> None:
        if tensor.encoding is None or tensor.encoding.tensor_scale is None or not self._holds_tensor_scale(tensor.name):
            return
        (part,) = self.placements[tensor.name].parts
        # A stack has a scale for each expert. This tensor is one of those experts, or all of them.
        *stack, rows, _ = self.conversion.shapes[part.name]
        scales = computed.setdefault(scale_name(part.name), np.ones(math.prod(stack)))
        scales[part.first // rows : (part.first + len(part.rows)) // rows] = tensor.encoding.tensor_scale

    def _holds_tensor_scale(self, name: str) -> bool:
        part, *others = self.placements[name].parts
        if others or scale_name(part.name) in self.conversion.shapes:
            return False
        return applies_tensor_scale(self._family, part.name, self.conversion.shapes)

    def _check_needs_no_tensor_scale(self, name: str) -> None:
        scale = scale_name(name)
        if scale in self.conversion.shapes:
            raise ValueError(f"{name} cannot be nvfp4: the model has its own {scale}. Use iq4_nl, of the same size.")
        check_needs_no_tensor_scale(self.matrices[name], self._family)

    def _check_stacks_are_whole(self, quantized: Collection[str]) -> None:
        stacks = self._stacks_of(quantized)
        for stack in self._stacks_of(name for name in self.matrices if name not in quantized):
            if stack in stacks:
                raise ValueError(f"a layer's experts are one tensor, {stack}, so all must be quantized, or none")

    def _stacks_of(self, matrices: Iterable[str]) -> dict[str, None]:
        return dict.fromkeys(self.placements[name].parts[0].name for name in matrices)

    def _by_matrix(self, by_source_name: Mapping[str, Value]) -> dict[str, Value]:
        return {matrix: value for name, value in by_source_name.items() for matrix in self.matrices_of(name)}


def _check_dtypes(matrices: Checkpoint) -> None:
    for tensor in matrices.tensors:
        if tensor.dtype not in _SOURCE_DTYPES:
            raise ValueError(f"{tensor.name} has the dtype {tensor.dtype}; gguf takes float32, float16 and bfloat16")


def _type_name(scheme: Scheme) -> str:
    return blocks.TYPE_NAMES[scheme.format.name]


def _without_codes(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    return [
        tensor._replace(encoding=None, read_codes=None) if tensor.name in names else tensor
        for tensor in checkpoint.tensors
    ]

"""Arranging a model's tensors and config so that mlx-lm loads them."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache

from fewbits._architectures import Role
from fewbits._architectures.mlx.placement import Shape, placement_of, why_left_out
from fewbits._architectures.mlx.record import MlxFamily
from fewbits._architectures.mlx.settings import unfollowed_settings
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.experts import is_stack, split
from fewbits._checkpoints.matrices import as_matrices, matrices_of, untransposed_name
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._targets.folder_model import FolderModel
from fewbits._targets.layout import Assignment, Serving
from fewbits._targets.mlx import nvfp4
from fewbits._targets.mlx.config import check_settings, model_settings, quantization_settings
from fewbits._targets.mlx.heads import heads_in, ties_head
from fewbits._targets.mlx.layout import MlxLayout
from fewbits._targets.model_card import ForRuntime
from fewbits._targets.target import Output, Target

_ON_CARD = ForRuntime(
    "mlx",
    {"library_name": "mlx", "pipeline_tag": "text-generation"},
    "To run it with mlx-lm, give this folder or its hub id as MODEL:\n\n"
    '```\npip install mlx-lm\nmlx_lm.generate --model MODEL --prompt "Hello"\nmlx_lm.server --model MODEL\n```\n\n',
)


class MlxModel(FolderModel):
    def __init__(self, source: Checkpoint, target: Target, output: Output, family: MlxFamily, dtype: str) -> None:
        check_settings(source)
        super().__init__(source, target, output, _ON_CARD)
        self.family = family
        self.dtype = dtype
        #: Those that `check_settings` lets pass.
        self.unfollowed = unfollowed_settings(source.config)
        for tensor in source.tensors:
            if tensor.dtype.startswith(("float64", "float8")):
                raise ValueError(f"{tensor.name} is {tensor.dtype}, and mlx-lm runs bfloat16, float16 or float32")

        matrices = self._as_matrices()
        left_out = {name: why_left_out(name, self.architecture, family, source.config) for name in matrices}
        matrices = matrices.view(_without, frozenset(name for name, reason in left_out.items() if reason))
        is_tied = ties_head(matrices, self.architecture, family)
        if is_tied:
            matrices = matrices.view(_without, frozenset(head.name for head in heads_in(matrices, self.architecture)))
        self.matrices = matrices
        self.placements = {
            tensor.name: placement_of(untransposed_name(tensor.name), tensor.shape, family)
            for tensor in matrices.tensors
        }
        #: For each of mlx-lm's tensors: the matrices that it holds pieces of, and its shape.
        self.members: dict[str, list[str]] = {}
        for name, placement in self.placements.items():
            for piece in placement.pieces:
                self.members.setdefault(piece.name, []).append(name)
        self.shapes = {path: self._checked_shape(path) for path in self.members}

        self._settings = model_settings(source.config, is_tied=is_tied)
        self._notes = [*_on_left_out(left_out.values()), *self.card.notes]
        self._decibels_lost = cache(lambda name: nvfp4.decibels_lost(matrices[name]))

    def matrices_of(self, name: str) -> list[str]:
        tensor = self.source[name]
        is_split = self.family.is_tested or self._is_merged_stack(tensor)
        names = matrices_of(tensor, self.architecture) if is_split else [name]
        return [matrix for matrix in names if matrix in self.matrices]

    def names_in_target(self, name: str) -> list[str]:
        pieces = (piece for matrix in self.matrices_of(name) for piece in self.placements[matrix].pieces)
        return list(dict.fromkeys(piece.name for piece in pieces))

    def writes(self, name: str) -> bool:
        """It leaves out buffers, towers, draft layers, and a copy of a tied head."""
        return bool(self.matrices_of(name))

    def layout(self, assignment: Assignment) -> MlxLayout:
        schemes: dict[str, Scheme] = {}
        for name, scheme in assignment.schemes.items():
            schemes |= dict.fromkeys(self.matrices_of(name), self.target.as_written(scheme))
        unscaled = [name for name, scheme in schemes.items() if scheme.format.has_tensor_scale]
        layout = MlxLayout(
            model=self,
            tensors=self.matrices,
            schemes=schemes,
            without_tensor_scale=frozenset(unscaled),
            notes=(*nvfp4.notes_on({name: self._decibels_lost(name) for name in unscaled}), *self._notes),
            serving=self._serving(),
            config=self._settings | quantization_settings(self._by_path(schemes)),
        )
        return layout.with_files(exponents={})

    def _as_matrices(self) -> Checkpoint:
        """A family without a record is written as its releases are, and mlx-lm's `sanitize` does the rest."""
        if self.family.is_tested:
            return as_matrices(self.source, self.architecture)
        stacks = [tensor.name for tensor in self.source.tensors if self._is_merged_stack(tensor)]
        return split(self.source, self.architecture.experts, stacks)

    def _is_merged_stack(self, tensor: Tensor) -> bool:
        """transformers reads such experts one by one too, since they are released so."""
        experts = self.architecture.experts
        return experts.loading == "merged" and is_stack(tensor.shape, tensor.name, experts)

    def _checked_shape(self, path: str) -> Shape:
        """Refuse pieces that would leave a hole in one of mlx-lm's tensors, or overwrite each other."""
        members = self.members[path]
        first = self.placements[members[0]]
        if first.expert is None:
            if len(members) > 1:
                raise ValueError(f"{self.source.label} has both {members[0]} and {members[1]}, which are one to mlx-lm")
            return first.shape

        placements = [self.placements[name] for name in members]
        experts = 1 + max(placement.expert or 0 for placement in placements)
        pieces = [piece for placement in placements for piece in placement.pieces if piece.name == path]
        kinds = {(self.matrices[name].shape, self.matrices[name].dtype) for name in members}
        if len(kinds) > 1 or sum(len(piece.rows) for piece in pieces) != experts * first.shape[0]:
            raise ValueError(f"the experts beside {members[0]} are not all there, or not of one shape and dtype")
        return (experts, *first.shape)

    def _by_path(self, schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        by_path = {}
        for path, members in self.members.items():
            kinds = Counter(schemes[name].format if name in schemes else None for name in members)
            if len(kinds) > 1:
                raise ValueError(
                    f"mlx-lm stacks a layer's experts in {path}, so all of them need one format, or none; "
                    "change --include, --exclude or the plan"
                )
            if members[0] in schemes:
                by_path[path] = schemes[members[0]]
        return by_path

    def _serving(self) -> Serving:
        if not self.has_tokenizer:
            return Serving(None, "mlx-lm will not run it: it has no tokenizer. Copy the model's into it.")
        cautions = [f"As in any MLX folder of this model, {fault.cause}." for fault in self.unfollowed]
        if not self.family.is_tested:
            cautions.append(
                f"fewbits was not tested in mlx-lm on {self.architecture.name}, so nothing shows that mlx-lm follows "
                "all its settings. Compare its output with the original's."
            )
        return Serving("mlx_lm.server --model", "mlx_lm.generate and mlx_lm.chat take the same --model.", (*cautions,))


def _without(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    return [tensor for tensor in checkpoint.tensors if tensor.name not in names]


def _on_left_out(reasons: Collection[str | None]) -> list[str]:
    parts = [reason for reason in dict.fromkeys(reasons) if reason and reason != Role.BUFFER.value]
    return [f"Left out, since mlx-lm has no place for them: {', '.join(parts)}."] if parts else []

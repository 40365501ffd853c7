"""Rounding a model's weights, as it trains, to exactly the values that an export of it will hold.

The export's own rules choose the weights and their encodings, so the two cannot drift apart. This imports torch.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from fewbits._architectures import Architecture
from fewbits._architectures.inspection import inspected
from fewbits._arrays import as_array, dtype_name
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.experts import is_stack, split
from fewbits._checkpoints.guessed_importance import guessed_importance
from fewbits._checkpoints.tensor import Encoding
from fewbits._formats import TILE, TILED, FloatType, Scheme
from fewbits._ops import cast, fake_quantize
from fewbits._ops.eager.quantize import with_straight_through
from fewbits._ops.tiles import for_tiles_as_rows
from fewbits._planning.fixed import by_scheme
from fewbits._planning.globs import resolved_globs
from fewbits._planning.request import Selection, SizeBudget, request_from
from fewbits._targets.encodings import encodings_for
from fewbits._targets.model import Outline
from fewbits._targets.presets import SchemePreset
from fewbits._targets.target import Target


class _Weight(NamedTuple):
    """A parameter. It is found through its module, since loading or sharding a model may replace it."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def unrounded(self) -> torch.Tensor:
        if parametrize.is_parametrized(self.module, self.attribute):
            return self.module.get_parameter(f"parametrizations.{self.attribute}.original")
        return self.module.get_parameter(self.attribute)


class RoundedAsExported(nn.Module):
    """The parametrization of one weight. `peers` are the other weights that a runtime fuses with it."""

    def __init__(self, name: str, peers: list[_Weight], schemes: Mapping[str, Scheme], target: Target) -> None:
        super().__init__()
        self.name = name
        self.peers = peers
        self.schemes = schemes
        self.target = target

    def forward(self, weight: torch.Tensor) -> Any:
        with torch.no_grad():
            matrices = _matrices(self.name, weight, self.target)
            encodings = self._encodings(matrices)
            result = weight.clone()
            for name, room in _matrices(self.name, result, self.target).items():
                if name in encodings:
                    room.copy_(_rounded(matrices[name], encodings[name]))
        return with_straight_through(weight, result)

    def _encodings(self, own: Mapping[str, torch.Tensor]) -> dict[str, Encoding]:
        matrices = dict(own)
        for peer in self.peers:
            matrices |= _matrices(peer.name, peer.unrounded, self.target)
        # A weight that is not finite decodes to NaN whatever its scale, and the loss will show that.
        peaks = torch.stack([matrix.abs().amax().float() for matrix in matrices.values()]).nan_to_num(0, 0)
        return encodings_for(
            self.schemes,
            dict(zip(matrices, peaks.tolist(), strict=True)),
            target=self.target,
            without_tensor_scale=(),
            importance={},
            seed=0,
            device=None,
            calibrating=False,
        )


class NarrowedAsExported(nn.Module):
    """The parametrization of a weight that an export only rounds to another float."""

    def __init__(self, to: FloatType) -> None:
        super().__init__()
        self.to_name = to.name

    def forward(self, weight: torch.Tensor) -> Any:
        return cast(weight, self.to_name).to(weight.dtype)


def round_as_exported(
    model: nn.Module, scheme: str | Scheme, kind: type[Target], include: list[str], exclude: list[str], *, pure: bool
) -> list[str]:
    """Register the parametrizations, and return the names of their weights."""
    request = _checked_scheme(scheme, kind, pure)
    if any(map(parametrize.is_parametrized, model.modules())):
        raise ValueError("the model already has parametrized weights: remove their parametrizations first")
    owners = _owners(model)
    checkpoint = _as_saved(model)
    target = kind.for_source(checkpoint, inspected(checkpoint.architecture, checkpoint.config, checkpoint))
    checkpoint = _with_experts_as_saved(checkpoint, target.architecture)
    outline = Outline(checkpoint, target)
    assignment = by_scheme(outline, request, resolved_globs(outline, Selection(include, exclude)))

    schemes = {name: _matrix_schemes(weight, assignment.schemes, target) for name, (weight, *_) in owners.items()}
    members: dict[str, dict[str, None]] = {}
    for name, own in schemes.items():
        for matrix in own:
            members.setdefault(target.fused_group(matrix), {})[name] = None

    parametrizations: dict[str, nn.Module] = {}
    for name, own in schemes.items():
        if name in assignment.dtypes:
            parametrizations[name] = NarrowedAsExported(assignment.dtypes[name])
        elif own:
            fused = {other: None for matrix in own for other in members[target.fused_group(matrix)]}
            peers = [owners[other][0] for other in fused if other != name]
            all_schemes = {matrix: each for other in fused for matrix, each in schemes[other].items()}
            parametrizations[name] = RoundedAsExported(name, peers, all_schemes, target)
    for name, parametrization in parametrizations.items():
        for weight in owners[name]:
            parametrize.register_parametrization(weight.module, weight.attribute, parametrization, unsafe=True)
    return list(parametrizations)


def _checked_scheme(given: str | Scheme, kind: type[Target], pure: bool) -> Scheme | SchemePreset:
    scheme = request_from(given, None, None, kind, pure=pure)
    if isinstance(scheme, SizeBudget):
        raise ValueError(f"training needs one format, and {given} stands for a mix: give pure=True, here and to export")
    if isinstance(scheme, SchemePreset):
        if scheme.activations is not None:
            raise ValueError(f"training rounds only weights, and {given} rounds activations too: give {scheme.weights}")
        return scheme
    if not isinstance(scheme, Scheme):
        raise ValueError(f"training needs one format for the weights, such as int4 or nvfp4, and not {given}")
    if scheme._is_random:
        raise ValueError(f"an export cannot repeat the random choices of {scheme}: use a rule that rounds to nearest")
    if scheme.format.has_tensor_scale and not kind.applies_every_tensor_scale:
        raise ValueError(
            f"{kind.runtimes} applies the tensor scale of {scheme} to only some weights: "
            f"train for {kind.format_without_tensor_scale}"
        )
    return scheme


def _owners(model: nn.Module) -> dict[str, list[_Weight]]:
    """Each parameter under its first name, with every module that holds it: a tied head follows its embedding."""
    by_parameter: dict[nn.Parameter, list[_Weight]] = {}
    for prefix, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            name = f"{prefix}.{attribute}".removeprefix(".")
            by_parameter.setdefault(parameter, []).append(_Weight(name, module, attribute))
    return {weights[0].name: weights for weights in by_parameter.values()}


def _as_saved(model: nn.Module) -> Checkpoint:
    """Only its names, shapes and dtypes are used, so the model may be on any device."""
    tensors = [
        Tensor(name, tuple(parameter.shape), dtype_name(parameter.dtype), partial(as_array, parameter, name))
        for name, parameter in model.named_parameters()
    ]
    config = getattr(model, "config", None)
    settings = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    return Checkpoint(type(model).__name__, tensors, settings)


def _with_experts_as_saved(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """transformers saves one by one the experts that it merged into stacks."""
    experts = architecture.experts
    stacks = [tensor.name for tensor in checkpoint.tensors if is_stack(tensor.shape, tensor.name, experts)]
    return split(checkpoint, experts, stacks) if experts.loading == "merged" else checkpoint


def _matrix_schemes(weight: _Weight, assigned: Mapping[str, Scheme], target: Target) -> dict[str, Scheme]:
    schemes = {}
    for matrix in _matrices(weight.name, weight.unrounded, target):
        if (scheme := assigned.get(matrix) or assigned.get(weight.name)) is None:
            continue
        schemes[matrix] = target.as_written(scheme)
    return schemes


def _matrices(name: str, weight: torch.Tensor, target: Target) -> dict[str, torch.Tensor]:
    """Views of the matrices that an export quantizes this weight as, by name. Their blocks run along the rows."""
    experts = target.architecture.experts
    if not is_stack(weight.shape, name, experts):
        is_turned = weight.ndim == 2 and target.architecture.is_transposed(name) and target.untransposes
        return {name: weight.T if is_turned else weight}
    matrices: dict[str, torch.Tensor] = {}
    for number, expert in enumerate(weight.mT if experts.is_transposed else weight):
        names = experts.part_names(name, number)
        if experts.is_interleaved:
            matrices |= {part: expert[first :: len(names)] for first, part in enumerate(names)}
        else:
            matrices |= dict(zip(names, expert.chunk(len(names)), strict=True))
    return matrices


def _rounded(matrix: torch.Tensor, encoding: Encoding) -> Any:
    scheme = encoding.scheme
    if encoding.exponent:
        factor = 2.0**encoding.exponent
        return fake_quantize(matrix.float() / factor, scheme) * factor
    if scheme.format.block == TILED:
        return _rounded_in_tiles(matrix, scheme)
    if encoding.largest is not None:
        # A row of the fused group's largest value gives the matrix the group's scale, for which no search is made.
        padded = nn.functional.pad(matrix, (0, 0, 0, 1), value=encoding.largest)
        return fake_quantize(padded, Scheme(scheme.format, rounding=scheme.rounding))[:-1]
    if encoding.guesses_importance:
        importance = guessed_importance(
            len(matrix), lambda start, stop: matrix[start:stop].detach().float().cpu().numpy()
        )
        return fake_quantize(matrix, scheme, importance=importance.by_column)
    return fake_quantize(matrix, scheme, tensor_scale=encoding.tensor_scale)


def _rounded_in_tiles(matrix: torch.Tensor, scheme: Scheme) -> Any:
    """Its rows are whole tiles long. The last band of rows may be short."""
    bands = []
    for band in matrix.split(TILE):
        tiles = band.unflatten(1, (-1, TILE)).transpose(0, 1)
        rounded = fake_quantize(tiles.flatten(1), for_tiles_as_rows(scheme))
        bands.append(rounded.view(tiles.shape).transpose(0, 1).flatten(1))
    return torch.cat(bands)

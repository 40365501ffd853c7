"""What an export has the runtime round while it runs: `--activations`, `--kv-cache`, and a plan's own choices."""

from collections.abc import Mapping
from typing import NamedTuple

from fewbits._architectures import Architecture
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.runtime_rounding import (
    KEY_PROJECTIONS,
    ActivationSchemes,
    cache_sites,
    draft_cache_sites,
    shared_cache_sites,
)
from fewbits._formats import FP8_CACHE, ActivationScheme, Scheme, activations_named, check_pair, one_of
from fewbits._planning.plan import Plan
from fewbits._targets.presets import SchemePreset
from fewbits._targets.spelling import searching_by_default
from fewbits._targets.target import Target


class ActivationOptions(NamedTuple):
    #: For the inputs of every projection.
    inputs: ActivationScheme | None = None
    rounds_cache: bool = False
    #: From a plan, by tensor. These go before `inputs`.
    planned: Mapping[str, ActivationScheme | None] = {}

    @property
    def input_schemes(self) -> set[ActivationScheme]:
        return {scheme for scheme in (self.inputs, *self.planned.values()) if scheme}

    def weight_schemes(self, usual: list[Scheme]) -> list[Scheme]:
        """Return the schemes that a budget may give a projection with such inputs."""
        if self.inputs is None:
            return usual
        return [scheme for scheme in usual if self.inputs.goes_with(scheme)] or [
            searching_by_default(self.inputs.weights[0])
        ]

    def sites(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], target: Target) -> ActivationSchemes:
        """Return the scheme of each place where the runtime rounds, if the weights have these schemes."""
        sites = self._input_sites(checkpoint, schemes, target) if self.input_schemes else {}
        if self.inputs and not sites and not self.planned:
            raise ValueError("--activations rounds the inputs of quantized projections, and there are none")
        if self.rounds_cache:
            sites |= dict.fromkeys(_cache_sites(checkpoint, target.architecture), FP8_CACHE)
        return sites

    def _input_sites(
        self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], target: Target
    ) -> dict[str, ActivationScheme]:
        architecture = target.architecture
        sites = {}
        firsts: dict[str, str] = {}
        for name, scheme in schemes.items():
            if not architecture.role(name).is_projection:
                if self.planned.get(name):
                    raise ValueError(
                        f"the plan rounds the inputs of {name}, which is not one of the layers' projections"
                    )
            elif inputs := self.planned.get(name, self._usual_inputs(name, architecture)):
                check_pair(scheme, inputs, f"the weights of {name}")
                if architecture.is_transposed(name) and len(checkpoint[name].shape) == 2:
                    raise ValueError(
                        f"--activations cannot apply to {name}: no runtime rounds the inputs of a transposed weight"
                    )
                sites[name] = inputs
            first = firsts.setdefault(target.fused_group(name), name)
            if sites.get(first) != sites.get(name):
                raise ValueError(f"runtimes fuse {first} and {name}, so they need the same activations")
        return sites

    def _usual_inputs(self, name: str, architecture: Architecture) -> ActivationScheme | None:
        """Calibration sees only the layers' inputs. Elsewhere a static scale would be a guess, and could clip."""
        is_unseen = not architecture.is_in_layer(name) and architecture.loads_packed
        if is_unseen and self.inputs and self.inputs.is_static:
            return None
        return self.inputs


def activation_options(
    activations: str | Scheme | None, kv_cache: str | None, request: object, kind: type[Target], *, has_text: bool
) -> ActivationOptions:
    """Read `export`'s arguments."""
    planned = request.activations if isinstance(request, Plan) else {}
    is_asked = activations is not None or kv_cache is not None or any(planned.values())
    if is_asked and not kind.holds_activations:
        raise ValueError(
            f"--activations and --kv-cache are for compressed-tensors: {kind.name} holds only weights. "
            f"{kind.kv_cache_hint}"
        )
    if kv_cache is not None:
        one_of(kv_cache, ("fp8", "fp8_e4m3"), "--kv-cache")
    inputs = None if activations is None else activations_named(activations)
    if isinstance(request, SchemePreset):
        _check_preset(request, inputs, has_text=has_text)
        inputs = request.activations
    options = ActivationOptions(
        inputs=inputs,
        rounds_cache=kv_cache is not None,
        planned={name: None if scheme is None else activations_named(scheme) for name, scheme in planned.items()},
    )
    if options.inputs and isinstance(request, Scheme):
        check_pair(request, options.inputs)
    static = [f"activations in {scheme.name}" for scheme in options.input_schemes if scheme.is_static]
    if (static or options.rounds_cache) and not has_text:
        subject = min(static, default="the keys and values of --kv-cache")
        raise ValueError(f"{subject} have static scales, which are found on text: give --text a file, or auto")
    return options


def _check_preset(preset: SchemePreset, asked: ActivationScheme | None, *, has_text: bool) -> None:
    own = preset.activations
    if asked is not None and asked != own:
        meaning = f"has activations in {own.name}" if own else "leaves activations unrounded"
        raise ValueError(
            f"{preset.name} {meaning}, so it takes no --activations {asked.name}: leave that out, or give -f a scheme "
            f"that goes with it, such as {asked.weights[0]}"
        )
    if own is not None and own.is_static and not has_text:
        raise ValueError(
            f"{preset.name} has static scales for its activations, which are found on text: give --text a file, or "
            "auto. FP8_DYNAMIC needs none"
        )


def _cache_sites(checkpoint: Checkpoint, architecture: Architecture) -> list[str]:
    own = cache_sites(checkpoint, architecture)
    if not own:
        raise ValueError(
            f"--kv-cache has no place for its scales in {checkpoint.label}: runtimes look for them in an "
            f"attention with {' or '.join(KEY_PROJECTIONS)}"
        )
    return [*own, *shared_cache_sites(architecture), *draft_cache_sites(checkpoint, architecture)]

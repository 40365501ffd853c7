"""What an export has the runtime round while it runs: `--activations`, `--kv-cache`, and a plan's own choices."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fewbits._architectures import Architecture
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.runtime_rounding import (
    KEY_PROJECTIONS,
    RuntimeRounding,
    cache_sites,
    draft_cache_sites,
    shared_cache_sites,
)
from fewbits._formats import FP8_CACHE, ActivationScheme, Scheme, activations_named, as_scheme, check_pair, one_of
from fewbits._planning import Plan
from fewbits._targets.target import Target


class ActivationOptions(NamedTuple):
    activations: ActivationScheme | None = None
    rounds_cache: bool = False
    #: From a plan, by tensor. These go before `activations`.
    planned: Mapping[str, ActivationScheme | None] = {}

    @property
    def input_schemes(self) -> set[ActivationScheme]:
        return {scheme for scheme in (self.activations, *self.planned.values()) if scheme}

    def menu(self, usual: Iterable[str]) -> list[Scheme]:
        """What a budget's projections may get."""
        schemes = [*map(as_scheme, usual)]
        if self.activations is None:
            return schemes
        return [*filter(self.activations.goes_with, schemes)] or [as_scheme(self.activations.weights[0])]

    def sites(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], target: Target) -> RuntimeRounding:
        architecture, sites, firsts = target.architecture, {}, dict[str, str]()
        for name in (name for name, inputs in self.planned.items() if inputs):
            if name in schemes and not architecture.role(name).is_projection:
                raise ValueError(f"the plan rounds the inputs of {name}, which is not one of the layers' projections")
        for name, scheme in schemes.items():
            if (inputs := self.planned.get(name, self._usual_inputs(name, architecture))) and architecture.role(
                name
            ).is_projection:
                check_pair(scheme, inputs, f"the weights of {name}")
                if architecture.is_transposed(name) and len(checkpoint[name].shape) == 2:
                    raise ValueError(
                        f"--activations cannot apply to {name}: no runtime rounds the inputs of a transposed weight"
                    )
                sites[name] = inputs
            if sites.get(first := firsts.setdefault(target.fused_group(name), name)) != sites.get(name):
                raise ValueError(f"runtimes fuse {first} and {name}, so they need the same activations")
        if self.activations and not sites and not self.planned:
            raise ValueError("--activations rounds the inputs of quantized projections, and there are none")
        if self.rounds_cache:
            if not (caches := cache_sites(checkpoint, architecture)):
                raise ValueError(
                    f"--kv-cache has no place for its scales in {checkpoint.label}: runtimes look for them in an "
                    f"attention with {' or '.join(KEY_PROJECTIONS)}"
                )
            caches += shared_cache_sites(architecture)
            caches += draft_cache_sites(checkpoint, architecture)
            sites |= dict.fromkeys(caches, FP8_CACHE)
        return sites

    def _usual_inputs(self, name: str, architecture: Architecture) -> ActivationScheme | None:
        """Calibration sees only the layers' inputs. Elsewhere a static scale would be a guess, and could clip."""
        is_unseen = not architecture.is_in_layer(name) and architecture.loads_packed
        return None if is_unseen and self.activations and self.activations.is_static else self.activations


def asked_rounding(
    activations: str | Scheme | None, kv_cache: str | None, wanted: object, kind: type[Target], *, has_text: bool
) -> ActivationOptions:
    planned = wanted.activations if isinstance(wanted, Plan) else {}
    if not kind.holds_rounding and (activations is not None or kv_cache is not None or any(planned.values())):
        raise ValueError(
            f"--activations and --kv-cache are for compressed-tensors: {kind.name} holds only weights. "
            "llama.cpp chooses its cache's type as it starts, with --cache-type-k and --cache-type-v"
        )
    asked = ActivationOptions(
        None if activations is None else activations_named(activations),
        kv_cache is not None and bool(one_of(kv_cache, ("fp8", "fp8_e4m3"), "--kv-cache")),
        {name: None if scheme is None else activations_named(scheme) for name, scheme in planned.items()},
    )
    if asked.activations and isinstance(wanted, Scheme):
        check_pair(wanted, asked.activations)
    static = [f"activations in {scheme.name}" for scheme in asked.input_schemes if scheme.is_static]
    if (static or asked.rounds_cache) and not has_text:
        subject = min(static, default="the keys and values of --kv-cache")
        raise ValueError(f"{subject} have static scales, which are found on text: give --text a file, or auto")
    return asked

"""Quantizing a language model's projections in the order that they run, on the inputs that they will really get."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fewbits._architectures import Role
from fewbits._arrays import as_array
from fewbits._calibration.channel_scales import ChannelScales
from fewbits._calibration.effort import Effort
from fewbits._calibration.experts import RoutedTokens
from fewbits._calibration.gradients import GradientMoments
from fewbits._calibration.observing import Observer
from fewbits._calibration.repair import Observation
from fewbits._calibration.solving import Projection, solve
from fewbits._calibration.static_scales import StaticScales
from fewbits._calibration.structure import holds_experts, structure_of
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.runtime_rounding import RuntimeRounding
from fewbits._checkpoints.tensor import Encoder, Encoding
from fewbits._engines.precision import float32
from fewbits._engines.transformers.experts import first_stack
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer
from fewbits._engines.transformers.hook_points import hooked
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._engines.transformers.products import bf16_autocast, running
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.snapshot import Snapshot
from fewbits._engines.transformers.weights import Location
from fewbits._ops import dequantize
from fewbits._progress import Stage, begin
from fewbits._words import counted, first_few

#: Tokens on which a layer's structure is found, and its folds are checked.
_PROBE = 32


class Calibration:
    """Its results, and all that a later run needs to go on from the last finished layer, are kept in `folder`."""

    def __init__(
        self,
        model: ModelOnText,
        encodings: Mapping[str, Encoding],
        encode: Encoder,
        rounding: RuntimeRounding,
        effort: Effort,
        folder: Path,
    ) -> None:
        self.model, self.stream, self.effort = model, model.stream, effort
        self.encodings, self.encode = encodings, encode
        self.overlay = Overlay(KeptFiles(folder / "layers"))
        self.rounding, self.static_scales = rounding, StaticScales(self.stream, rounding, self.overlay)
        self.smooths = any(scheme.is_integer for scheme in rounding.values())
        self.gradients = GradientMoments(folder / "gradients")
        by_layer = self.stream.architecture.folds_by_layer(self.stream.checkpoint.shapes)
        self.folds = [fold for folds in by_layer.values() for fold in folds] if effort.folds_scales else []

    def run(self, seed: int, progress: Callable[[int, int], object]) -> Checkpoint:
        """The model's checkpoint, with the results over it. What was left out goes in the model's notes."""
        stream, tokens, scratch = self.stream, self.model.samples.tokens, self.model.scratch
        # bfloat16 products would add about as much noise as rounding to 8 bits does.
        is_coarse = any(encoding.scheme.format.element.bits < 8 for encoding in self.encodings.values())
        with running(stream.device):
            if self.effort.feeds_rows:
                begin(Stage.GRADIENTS)
                with bf16_autocast(stream.device):
                    self.gradients.collect(self.model, self.encodings, seed, progress)
            begin(Stage.CALIBRATE)
            original, quantized = (stream.start(in_batches(tokens), scratch) for _ in range(2))
            probe = stream.start([tokens[:1, :_PROBE]], scratch)
            snapshot = Snapshot(self.overlay.kept, [original, quantized, probe])
            state = {"layers": 0, "unrepaired": 0} | snapshot.restore(stream.device)
            with bf16_autocast(stream.device, allowed=is_coarse):
                for layer in stream.layers(range(state["layers"], len(stream))):
                    progress(layer.number, len(stream))
                    unrepaired = state["unrepaired"] + self._layer(layer, original, quantized, probe)
                    snapshot.save(state := {"layers": layer.number + 1, "unrepaired": unrepaired})
                self._head(original, quantized)

        if unreached := self.static_scales.fill_unreached(self.overlay.over(stream.checkpoint)):
            self.model.notes.append(
                f"Given the widest static scale, as no text reaches them: {first_few(unreached, 2)}."
            )
        calibrated = self.overlay.over(stream.checkpoint)
        if state["unrepaired"]:
            self.model.notes.append(
                f"Calibration did not repair the residual stream in {counted(state['unrepaired'], 'layer')}: this "
                "model does not simply add its branches to it. Expect a slightly higher KL."
            )
        by_cause: dict[str, list[str]] = {}
        for name in self.encodings:
            if calibrated[name].encoding is None:
                by_cause.setdefault(_why_uncalibrated(stream.architecture.role(name)), []).append(name)
        for cause, names in by_cause.items():
            self.model.notes.append(f"Rounded without calibration, as {cause}: {first_few(names, 2)}.")
        return calibrated

    def _layer(self, layer: Layer, original: HiddenStates, quantized: HiddenStates, probe: HiddenStates) -> bool:
        """For each group of projections that share an input: observe, solve, replace. True if it has no branches."""
        stream, locations = self.stream, self.stream.locations(layer, self.encodings)
        with float32(stream.device):
            structure = structure_of(layer.module, partial(probe.run, layer, 0), probe.hidden[0])
        observer = Observer(layer, structure, original, quantized, self.model.scratch, keeps_samples=self.smooths)
        folds = [fold for fold in self.folds if fold.consumers[0] in locations]
        # Where later layers read this one's values, scaling them would change those layers too.
        folds = [fold for fold in folds if not original.shares_state or len(stream.checkpoint[fold.source].shape) == 1]
        rescaled = ChannelScales(stream, layer, folds, locations, self.rounding, self.gradients)
        with float32(stream.device):
            rescaled.apply(observer, structure.groups, lambda: probe.run(layer, 0) - probe.hidden[0])
            probe.advance(layer)
        for name, values in rescaled.vectors.items():
            self.overlay.put_values(name, as_array(values.cpu(), name))

        weights = {
            name: at.within(stream.model.get_parameter_or_buffer(at.parameter)) for name, at in locations.items()
        }
        encodings = self.encode({name: max(map(abs, map(float, w.aminmax()))) for name, w in weights.items()})
        by_module: dict[nn.Module, list[str]] = {}
        for name, location in locations.items():
            by_module.setdefault(stream.module_at(location), []).append(name)

        def projection(name: str) -> Projection:
            is_transposed = stream.architecture.is_transposed(name)
            moments = self.gradients.blocks(name, rescaled.row_scales.get(name))
            return Projection(
                name, weights[name].T if is_transposed else weights[name], encodings[name], is_transposed, moments
            )

        # From here on the layer gets rounded inputs, so that its weights can make up for them.
        with hooked(stream, rounders := self.static_scales.rounders_for(layer, quantized)):
            for group in structure.groups:
                names = [name for module in group for name in by_module.get(module, ())]
                if names and holds_experts(group[0]):
                    routed = RoutedTokens(group[0], observer, self.model.scratch, rounders)
                    self._experts(group[0], routed, {name: locations[name] for name in names}, projection)
                elif names:
                    self._replace([projection(name) for name in names], observer.observe(group))
            observer.finish()
        return not structure.branches and bool(locations)

    def _experts(
        self,
        module: nn.Module,
        routed: RoutedTokens,
        locations: Mapping[str, Location],
        projection: Callable[[str], Projection],
    ) -> None:
        parts: dict[tuple[int | None, bool], list[str]] = {}
        for name, location in locations.items():
            parts.setdefault((location.expert, location.parameter.endswith("down_proj")), []).append(name)
        for expert, matrix in enumerate(module.get_parameter(first_stack(module))):
            gate_up = matrix.T if self.stream.architecture.experts.is_held_transposed else matrix
            before = gate_up.clone()
            self._replace([*map(projection, parts.get((expert, False), ()))], routed.at_input(expert))
            self._replace(
                [*map(projection, parts.get((expert, True), ()))], routed.after_activation(expert, before, gate_up)
            )

    def _head(self, original: HiddenStates, quantized: HiddenStates) -> None:
        """A tied one is calibrated under the embedding's name, and not repaired: it must still embed as it did."""
        stream, name = self.stream, self.stream.head_name
        if name not in self.encodings:
            return
        is_tied = stream.architecture.role(name) is not Role.HEAD

        def observations() -> Iterator[Observation]:
            for batch in original.batches:
                ours, theirs = (stream.head_inputs(flow.hidden[batch]) for flow in (quantized, original))
                yield Observation(ours, None, None if is_tied else theirs)

        with stream.head():
            weight = stream.model.get_output_embeddings().weight
            self._replace([Projection(name, weight, self.encodings[name])], observations())

    def _replace(self, projections: Sequence[Projection], observations: Iterable[Observation]) -> None:
        for projection, result in solve(projections, observations, self.effort.refinements) if projections else ():
            self.overlay.put(projection.name, result, projection.encoding)
            decoded = torch.from_numpy(dequantize(result)).mul_(2.0**projection.encoding.exponent)
            projection.weight.copy_(decoded.T if projection.is_transposed else decoded)


def _why_uncalibrated(role: Role) -> str:
    if role is Role.EMBEDDING:
        return "rows that are looked up have no inputs to calibrate on"
    if role in (Role.EXPERT, Role.VISION):
        return "no text reaches them"
    return "they are no projections of the decoder layers that were run"

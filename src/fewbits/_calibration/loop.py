"""Quantizing a language model's projections in the order that they run, on the inputs that they will really get."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import nn

from fewbits._architectures import Fold, Role
from fewbits._arrays import as_array
from fewbits._calibration.channel_scales import ChannelScales
from fewbits._calibration.effort import Effort
from fewbits._calibration.experts import RoutedTokens
from fewbits._calibration.gradients import GradientMoments
from fewbits._calibration.input_squares import keep_squares
from fewbits._calibration.observing import Observer
from fewbits._calibration.original_pass import OriginalPass
from fewbits._calibration.repair import Observation
from fewbits._calibration.rungs import Calibrated, RungToCalibrate, Shared, is_coarse
from fewbits._calibration.solving import Projection, solve
from fewbits._calibration.square_hooks import summing_squares
from fewbits._calibration.static_scales import StaticScales
from fewbits._calibration.structure import holds_experts, structure_of
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import Overlay
from fewbits._engines.precision import float32, running
from fewbits._engines.snapshot import final_progress, finish
from fewbits._engines.transformers.attention import quick_layers
from fewbits._engines.transformers.experts import first_stack
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer
from fewbits._engines.transformers.hook_points import hooked, largest_magnitude
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.snapshot import Snapshot
from fewbits._engines.transformers.weights import Location
from fewbits._ops import dequantize
from fewbits._progress import Stage, begin
from fewbits._words import counted, first_few

#: Tokens on which a layer's structure is found, and its folds are checked.
_PROBE_TOKENS = 32


class Calibration:
    """Takes the original through the layers once, and each rung through every layer while that is loaded."""

    def __init__(self, model: ModelOnText, rungs: Sequence[RungToCalibrate], shared: Shared, effort: Effort) -> None:
        self.model = model
        self.stream = model.stream
        self.shared = shared
        self.effort = effort
        self.gradients = GradientMoments(shared.gradients_folder)
        self.kept = KeptFiles(shared.original_folder)
        self.rungs = [_RungCalibration(model, rung, effort, self.gradients) for rung in rungs]

    def run(self, seed: int, progress: Callable[[int, int], object]) -> list[Calibrated]:
        """What an earlier run finished is not done again."""
        device = self.stream.device
        unfinished = [rung for rung in self.rungs if not rung.is_finished]
        lacks_imatrix = bool(self.shared.imatrix_names) and final_progress(self.kept) is None
        with running(device):
            if unfinished and self.effort.feeds_rows:
                begin(Stage.GRADIENTS)
                with quick_layers(device):
                    self.gradients.collect(self.model, self.shared.names, seed, progress)
            begin(Stage.CALIBRATE)
            if unfinished or lacks_imatrix:
                self._layers_and_head(unfinished, progress)
        return [rung.result() for rung in self.rungs]

    def _layers_and_head(self, rungs: list[_RungCalibration], progress: Callable[[int, int], object]) -> None:
        stream = self.stream
        tokens = self.model.samples.tokens
        original = stream.start(in_batches(tokens), self.model.scratch)
        probe = stream.start([tokens[:1, :_PROBE_TOKENS]], self.model.scratch)
        for rung in rungs:
            rung.start()

        # The original's snapshot is saved last, so only a rung that is new, or was damaged, can be behind it.
        snapshot = Snapshot(self.kept, [original, probe])
        first_layer = snapshot.progress().get("layers", 0)
        if any(rung.finished_layers < first_layer for rung in rungs):
            first_layer = 0
        else:
            snapshot.restore(stream.device)

        for layer in stream.layers(range(first_layer, len(stream))):
            progress(layer.number, len(stream))
            self._layer(layer, [rung for rung in rungs if rung.finished_layers == layer.number], original, probe)
            snapshot.save({"layers": layer.number + 1})
        for rung in rungs:
            rung.finish(original)
        finish(self.kept, {})

    def _layer(self, layer: Layer, rungs: list[_RungCalibration], original: HiddenStates, probe: HiddenStates) -> None:
        stream = self.stream
        with float32(stream.device):
            structure = structure_of(layer.module, partial(probe.run, layer, 0), probe.hidden[0])
            probe_after = probe.run(layer, 0)

        smooths = any(scheme.is_integer for rung in rungs for scheme in rung.activation_schemes.values())
        with (
            quick_layers(stream.device, allowed=self.shared.is_coarse),
            summing_squares(stream, stream.locations(layer, self.shared.imatrix_names)) as squares,
        ):
            original_pass = OriginalPass(layer, structure, original, self.model.scratch, keeps_samples=smooths)
        keep_squares(self.kept, layer.number, squares)

        for rung in rungs:
            if rung is not rungs[0]:
                stream.reload(layer)
            rung.advance(original_pass, probe)
        probe.hidden[0] = probe_after


class _RungCalibration:
    """One quantized model on its way through the layers."""

    def __init__(self, model: ModelOnText, rung: RungToCalibrate, effort: Effort, gradients: GradientMoments) -> None:
        self.model = model
        self.stream = model.stream
        self.tensors = rung.tensors
        self.encodings = rung.encodings
        self.encode = rung.encode
        self.activation_schemes = rung.activations
        self.effort = effort
        self.gradients = gradients
        self.overlay = Overlay(KeptFiles(rung.folder / "layers"))
        self.static_scales = StaticScales(self.stream, self.activation_schemes, self.overlay)
        self.folds: list[Fold] = []
        if effort.folds_scales:
            for folds in self.stream.architecture.folds_by_layer(self.stream.checkpoint.shapes).values():
                self.folds += folds

        final = final_progress(self.overlay.kept)
        self.is_finished = final is not None
        self.finished_layers = 0
        self.unrepaired_layers: int = final["unrepaired"] if final else 0

    def start(self) -> None:
        """Embed the samples, or take them from where an earlier run left them."""
        self.states = self.stream.start(in_batches(self.model.samples.tokens), self.model.scratch)
        self.snapshot = Snapshot(self.overlay.kept, [self.states])
        saved = self.snapshot.restore(self.stream.device)
        self.finished_layers = saved.get("layers", 0)
        self.unrepaired_layers = saved.get("unrepaired", 0)

    def advance(self, original: OriginalPass, probe: HiddenStates) -> None:
        """Calibrate the loaded layer, which leaves the quantized weights in it."""
        with quick_layers(self.stream.device, allowed=is_coarse(self.encodings)):
            is_repaired = self._layer(original, probe)
        if not is_repaired:
            self.unrepaired_layers += 1
        self.finished_layers += 1
        self.snapshot.save({"layers": self.finished_layers, "unrepaired": self.unrepaired_layers})

    def finish(self, original: HiddenStates) -> None:
        with quick_layers(self.stream.device, allowed=is_coarse(self.encodings)):
            self._head(original, self.states)
        finish(self.overlay.kept, {"unrepaired": self.unrepaired_layers})

    def result(self) -> Calibrated:
        notes = []
        unreached = self.static_scales.fill_unreached(self.overlay.over(self.stream.checkpoint))
        if unreached:
            notes.append(f"Given the widest static scale, as no text reaches them: {first_few(unreached, 2)}.")
        if self.unrepaired_layers:
            notes.append(
                f"Calibration did not repair the residual stream in {counted(self.unrepaired_layers, 'layer')}: this "
                "model does not simply add its branches to it. Expect a slightly higher KL."
            )
        calibrated = self.overlay.over(self.tensors)
        return Calibrated(calibrated, notes + self._notes_on_uncalibrated(calibrated))

    def _layer(self, original: OriginalPass, probe: HiddenStates) -> bool:
        """Observe, solve and replace each group of projections that share an input.

        Return False if the residual stream needed repair, and the layer has no branches that could give it.
        """
        stream = self.stream
        scratch = self.model.scratch
        layer = original.layer
        structure = original.structure
        locations = stream.locations(layer, self.encodings)
        observer = Observer(original, self.states, scratch)

        folds = self._folds_into(locations, shares_state=self.states.shares_state)
        channel_scales = ChannelScales(stream, layer, folds, locations, self.activation_schemes, self.gradients)
        with float32(stream.device):
            channel_scales.apply(observer, structure.groups, lambda: probe.run(layer, 0) - probe.hidden[0])
        for name, values in channel_scales.vectors.items():
            self.overlay.put_values(name, as_array(values.cpu(), name))

        weights = {name: stream.weight_at(location) for name, location in locations.items()}
        encodings = self.encode({name: largest_magnitude(weight) for name, weight in weights.items()})
        names_by_module: dict[nn.Module, list[str]] = {}
        for name, location in locations.items():
            names_by_module.setdefault(stream.module_at(location), []).append(name)

        def projection(name: str) -> Projection:
            """Make it only when its turn comes, since its gradient's moments are large."""
            is_transposed = stream.architecture.is_transposed(name)
            weight = weights[name].T if is_transposed else weights[name]
            moments = self.gradients.blocks(name, channel_scales.row_scales.get(name))
            return Projection(name, weight, encodings[name], is_transposed, moments)

        # From here on the layer gets quantized inputs, so that its weights can make up for them.
        quantizers = self.static_scales.quantizers_for(layer, self.states)
        with hooked(stream, quantizers):
            for group in structure.groups:
                names = [name for module in group for name in names_by_module.get(module, ())]
                if not names:
                    continue
                if holds_experts(group[0]):
                    routed = RoutedTokens(group[0], observer, scratch, quantizers)
                    self._experts(group[0], routed, {name: locations[name] for name in names}, projection)
                else:
                    self._quantize([projection(name) for name in names], observer.observe(group))
            observer.finish()
        return bool(structure.branches) or not locations

    def _folds_into(self, names: Collection[str], *, shares_state: bool) -> list[Fold]:
        folds = [fold for fold in self.folds if fold.consumers[0] in names]
        if shares_state:
            # Later layers read this one's values, and scaling those would change them too. So only norms are folded.
            return [fold for fold in folds if len(self.stream.checkpoint[fold.source].shape) == 1]
        return folds

    def _experts(
        self,
        module: nn.Module,
        routed: RoutedTokens,
        locations: Mapping[str, Location],
        projection: Callable[[str], Projection],
    ) -> None:
        gate_up_names: dict[int | None, list[str]] = defaultdict(list)
        down_names: dict[int | None, list[str]] = defaultdict(list)
        for name, location in locations.items():
            if location.parameter.endswith("down_proj"):
                down_names[location.expert].append(name)
            else:
                gate_up_names[location.expert].append(name)

        for expert, matrix in enumerate(module.get_parameter(first_stack(module))):
            gate_up = matrix.T if self.stream.architecture.experts.is_held_transposed else matrix
            original_gate_up = gate_up.clone()
            self._quantize([projection(name) for name in gate_up_names[expert]], routed.at_input(expert))
            down_inputs = routed.after_activation(expert, original_gate_up, gate_up)
            self._quantize([projection(name) for name in down_names[expert]], down_inputs)

    def _head(self, original: HiddenStates, quantized: HiddenStates) -> None:
        """A tied head is calibrated under the embedding's name, and not repaired: it must still embed as it did."""
        stream = self.stream
        name = stream.head_name
        if name not in self.encodings:
            return
        is_tied = stream.architecture.role(name) is not Role.HEAD

        def observations() -> Iterator[Observation]:
            for batch in original.batches:
                inputs = stream.head_inputs(quantized.hidden[batch])
                original_inputs = None if is_tied else stream.head_inputs(original.hidden[batch])
                yield Observation(inputs, original_inputs=original_inputs)

        with stream.head():
            weight = stream.model.get_output_embeddings().weight
            # Nothing runs after the head, and the next rung needs it as it was.
            head = Projection(name, weight, self.encodings[name])
            ((_, codes),) = solve([head], observations(), self.effort.refinements)
            self.overlay.put(name, codes, head.encoding)

    def _quantize(self, projections: Sequence[Projection], observations: Iterable[Observation]) -> None:
        """Keep the solver's codes, and put what they decode to in the loaded model."""
        if not projections:
            return
        for projection, quantized in solve(projections, observations, self.effort.refinements):
            self.overlay.put(projection.name, quantized, projection.encoding)
            decoded = torch.from_numpy(dequantize(quantized)).mul_(2.0**projection.encoding.exponent)
            projection.weight.copy_(decoded.T if projection.is_transposed else decoded)

    def _notes_on_uncalibrated(self, calibrated: Checkpoint) -> list[str]:
        by_cause: dict[str, list[str]] = {}
        for name in self.encodings:
            if calibrated[name].encoding is None:
                cause = _why_uncalibrated(self.stream.architecture.role(name))
                by_cause.setdefault(cause, []).append(name)
        return [f"Rounded without calibration, as {cause}: {first_few(names, 2)}." for cause, names in by_cause.items()]


def _why_uncalibrated(role: Role) -> str:
    if role is Role.EMBEDDING:
        return "rows that are looked up have no inputs to calibrate on"
    if role in (Role.EXPERT, Role.VISION):
        return "no text reaches them"
    return "they are no projections of the decoder layers that were run"

"""What quantizing does to each layer's output in a torch model: alone, and accumulated through the model."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._analysis.samples import Samples
from fewbits._analysis.weights import Options, measure_weights
from fewbits._checkpoints import open_source
from fewbits._checkpoints.axes import input_axes
from fewbits._checkpoints.selection import select
from fewbits._engines.modules.data_flow import DataFlow
from fewbits._engines.modules.layers import Weight, known_axis, replaced, weights_of, with_activations
from fewbits._engines.modules.outputs import OutputKey, OutputReader, OutputStore
from fewbits._engines.modules.running import borrowed, run
from fewbits._engines.modules.structures import Batch, batches_of, private_copy
from fewbits._formats import Scheme
from fewbits._ops import compare, fake_quantize
from fewbits._ops.decoding import decoded
from fewbits._report import Report, Row
from fewbits._targets.encodings import seed_for

_KINDS = ("alone", "alone+activations", "accumulated", "accumulated+activations")


def analyze_model(model: nn.Module, inputs: Any, options: Options) -> Report:
    weights = {weight.name: weight for weight in weights_of(model)}
    checkpoint = open_source({name: weight.value for name, weight in weights.items()})
    checkpoint.label = type(model).__name__
    aliases = {name: [weight.layer, name.rpartition(".")[0]] for name, weight in weights.items()}
    tensors, skipped = select(checkpoint, options.include, options.exclude, aliases)

    axes: dict[Weight, int | None] = {}
    for tensor, axis in zip(tensors, input_axes(checkpoint, tensors, options.axis), strict=True):
        weight = weights[tensor.name]
        axes[weight] = known_axis(weight, axis) if options.axis is None else axis

    # A tied weight is one tensor: it is measured once, and has the same noise wherever it is used.
    names_by_id: dict[int, str] = {}
    first_names = {weight: names_by_id.setdefault(id(weight.value), weight.name) for weight in axes}
    distinct = []
    for tensor in tensors:
        weight = weights[tensor.name]
        if first_names[weight] == weight.name:
            distinct.append((tensor, axes[weight]))
        else:
            skipped.append({"name": weight.name, "reason": "tied to an earlier tensor", "to": first_names[weight]})
    report = measure_weights(checkpoint, distinct, skipped, options, aliases).report
    if inputs is None:
        return report

    study = _Study(model, axes, first_names, options)
    flow = DataFlow()
    with borrowed(model):
        for index, batch in enumerate(batches_of(inputs)):
            study.run_batch(index, batch, flow)
    observed = {place.name for place, _, _ in study.results}
    skipped += [{"name": layer, "reason": "not observed"} for layer in study.layers if layer not in observed]
    skipped += [{**place._asdict(), "reason": "ran differently once quantized"} for place in study.diverged]
    if not study.results:
        raise ValueError(f"no layer of {checkpoint.label} was called, and it returned no floating tensor")
    return replace(report, rows=report.rows + study.rows(), skipped=skipped, graph=flow.graph())


class _Study:
    """Runs the model as it is and with each scheme, and compares the outputs of the layers that hold weights."""

    def __init__(
        self, model: nn.Module, axes: dict[Weight, int | None], first_names: dict[Weight, str], options: Options
    ) -> None:
        self.model = model
        self.axes = axes
        self.first_names = first_names
        self.options = options
        self.layers: dict[str, list[Weight]] = {}
        for weight in axes:
            self.layers.setdefault(weight.layer, []).append(weight)
        #: Those layers, and the whole model, whose name is empty.
        self.watched = {name: model.get_submodule(name) for name in (*self.layers, "")}
        self.reader = OutputReader()
        self.originals = OutputStore()
        #: By output, scheme and kind.
        self.results: dict[tuple[OutputKey, Scheme, str], Samples] = {}
        self.diverged: dict[OutputKey, None] = {}
        self.batch_index = 0
        self.is_rerunning = False

    def run_batch(self, index: int, batch: Batch, flow: DataFlow) -> None:
        self.batch_index = index
        self.originals.start_batch()
        with flow.following(self.model) if index == 0 else nullcontext():
            self._run_original(batch, flow)
        for scheme in self.options.schemes:
            with replaced(self._quantized(list(self.axes), scheme)):
                self._run_quantized(batch, scheme, "accumulated")
                self._run_quantized(batch, scheme, "accumulated+activations")

    def rows(self) -> list[Row]:
        """Return them by kind, and within a kind in the order that the layers ran."""
        places = dict.fromkeys(place for place, _, _ in self.results)
        order = {place: index for index, place in enumerate(places)}

        def rank(key: tuple[OutputKey, Scheme, str]) -> tuple[int, int]:
            place, _, kind = key
            return _KINDS.index(kind), order[place]

        rows = []
        for place, scheme, kind in sorted(self.results, key=rank):
            samples = self.results[place, scheme, kind]
            rows.append(samples.row(place.name, kind, str(scheme), place.call, place.output))
        return rows

    def _run_original(self, batch: Batch, flow: DataFlow) -> None:
        """Keep each layer's output, and call the layer again on the same input with each scheme."""
        pending: list[Batch] = []
        calls: Counter[str] = Counter()

        def remember(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if not self.is_rerunning:
                pending.append(private_copy(Batch(arguments, keywords)))

        def observe(name: str, _: int, given: Batch, returned: Any) -> None:
            if self.is_rerunning:
                return
            call = calls[name]
            calls[name] += 1
            for place, output in self.reader.outputs_in(name, call, self.watched[name], returned):
                self.originals.keep(place, output)
            if name in self.layers:
                self.is_rerunning = True
                with flow.paused():
                    self._rerun(name, call, pending.pop())
                self.is_rerunning = False

        with ExitStack() as stack:
            for name in self.layers:
                stack.enter_context(
                    self.watched[name].register_forward_pre_hook(remember, prepend=True, with_kwargs=True)
                )
            run(self.model, batch, self.watched, observe)

    def _rerun(self, name: str, call: int, given: Batch) -> None:
        layer = self.watched[name]
        for scheme in self.options.schemes:
            quantized_input = with_activations(layer, given, self._activation_quantizer(name, call, scheme))
            with replaced(self._quantized(self.layers[name], scheme)):
                for kind, batch in (("alone", given), ("alone+activations", quantized_input)):
                    arguments, keywords = private_copy(batch)
                    with torch.random.fork_rng(devices=[]):
                        self._record(scheme, kind, name, call, batch, layer(*arguments, **keywords))

    def _run_quantized(self, batch: Batch, scheme: Scheme, kind: str) -> None:
        calls: Counter[str] = Counter()

        def quantize_input(name: str, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Batch:
            quantizer = self._activation_quantizer(name, calls[name], scheme)
            calls[name] += 1
            return with_activations(layer, Batch(arguments, keywords), quantizer)

        with ExitStack() as stack:
            if kind.endswith("activations"):
                for name in self.layers:
                    layer = self.watched[name]
                    hook = partial(quantize_input, name)
                    stack.enter_context(layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            run(self.model, batch, self.watched, partial(self._record, scheme, kind))

    def _record(self, scheme: Scheme, kind: str, name: str, call: int, given: Batch, returned: Any) -> None:
        for place, output in self.reader.outputs_in(name, call, self.watched[name], returned):
            kept = self.originals.kept.get(place)
            # A router may send other tokens to an expert once the weights have changed.
            if kept is None or kept.array.data.shape != output.array.data.shape:
                self.diverged[place] = None
                continue
            if (place, scheme, kind) not in self.results:
                self.results[place, scheme, kind] = Samples(kept.array.data.shape)
            self.results[place, scheme, kind].add(compare(kept.array, output.array))

    def _quantized(self, weights: list[Weight], scheme: Scheme) -> dict[Weight, torch.Tensor]:
        """Quantize afresh each time: that is quicker than a forward pass, and keeps no copy for each scheme."""
        values = {}
        for weight in weights:
            original = weight.value
            plain, _ = decoded(original)
            axis = self.axes[weight]
            if axis is None:  # Blocks run along all but the first axis.
                plain = plain.flatten(1)
                axis = 1
            seed = seed_for(self.first_names[weight], self.options.seed)
            rounded = fake_quantize(plain, scheme, axis=axis, seed=seed)
            values[weight] = rounded.view(original.shape).to(original.device)
        return values

    def _activation_quantizer(
        self, name: str, call: int, scheme: Scheme
    ) -> Callable[[torch.Tensor, int], torch.Tensor]:
        seed = seed_for(f"{name}\0{call}\0{self.batch_index}", self.options.seed)
        return lambda tensor, axis: fake_quantize(tensor.cpu(), scheme, axis=axis, seed=seed).to(tensor.device)

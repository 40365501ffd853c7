"""Comparing the outputs of every module of two torch models, batch by batch."""

from contextlib import nullcontext
from typing import Any

from torch import nn

from fewbits._analysis.output_errors import Compared, OutputErrors, add_input_errors
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._analysis.samples import compare_named
from fewbits._engines.modules.data_flow import DataFlow
from fewbits._engines.modules.fusion import Fusions
from fewbits._engines.modules.outputs import Output, OutputKey, OutputReader, OutputStore
from fewbits._engines.modules.running import Watch, borrowed
from fewbits._engines.modules.structures import Batch, batches_of
from fewbits._report import Report, Row
from fewbits._report.gaps import ONLY_ACTUAL, ONLY_REFERENCE
from fewbits._stats import ErrorStats

_LABELS = ("the reference model", "the actual model")


def diff_models(reference: nn.Module, actual: nn.Module, inputs: Any, pairing: Pairing) -> Report:
    comparison = _Comparison(reference, actual, pairing)
    flow = DataFlow()
    with (
        borrowed(reference),
        borrowed(actual),
        Watch(reference, comparison.reference_modules) as reference_watch,
        Watch(actual, comparison.actual_modules) as actual_watch,
    ):
        for index, batch in enumerate(batches_of(inputs)):
            with flow.following(reference) if index == 0 else nullcontext():
                comparison.run_reference(reference_watch, batch)
            comparison.run_actual(actual_watch, batch)
    rows = comparison.rows()
    skipped = comparison.skipped()
    if not rows:
        raise nothing_to_compare(_LABELS, skipped)
    add_input_errors(rows, flow.graph())
    return Report(
        source=type(reference).__name__,
        actual=type(actual).__name__,
        rows=rows,
        totals=[],
        skipped=skipped,
        graph=flow.graph(),
    )


def _modules_of(model: nn.Module) -> dict[str, nn.Module]:
    # Torch's quantized layers keep their weights in a module that is never called.
    return {name: module for name, module in model.named_modules() if not name.endswith("_packed_params")}


class _Comparison:
    def __init__(self, reference: nn.Module, actual: nn.Module, pairing: Pairing) -> None:
        self.reference_modules = _modules_of(reference)
        self.actual_modules = _modules_of(actual)
        self.pairs, self.unpaired = pairing.pair(self.reference_modules, self.actual_modules, _LABELS)
        partners = {name: self.actual_modules.get(pairing.partner_of(name)) for name in self.reference_modules}
        self.fusions = Fusions(self.reference_modules, partners)
        self.reader = OutputReader(reference, actual)
        self.reference_outputs = OutputStore()
        self.last_compared: tuple[Output, Output, ErrorStats] | None = None
        self.errors = OutputErrors()
        #: For each call of a reference module that fusion folded away, the module that now does its work.
        self.hosts: dict[tuple[str, int], tuple[str, int]] = {}
        #: The outputs that only one of the models gave, each with the reason for skipping it.
        self.unmatched: dict[OutputKey, str] = {}
        self.called: set[str] = set()

    def run_reference(self, watch: Watch, batch: Batch) -> None:
        def keep(name: str, call: int, given: Batch, returned: Any) -> None:
            self.called.add(name)
            module = self.reference_modules[name]
            if self.fusions.gone and (host := self.fusions.host_of((name, call), given.arguments, returned)):
                self.hosts[name, call] = host
                name, call = host
            if name not in self.pairs:
                self.reader.pass_over()
                return
            for place, output in self.reader.outputs_in(name, call, module, returned):
                self.reference_outputs.keep(place, output)

        self.reference_outputs.start_batch()
        watch.run(batch, keep)

    def run_actual(self, watch: Watch, batch: Batch) -> None:
        waiting = dict(self.reference_outputs.kept)
        compared = []
        names: dict[str, list[str]] = {}
        for name, partner in self.pairs.items():
            names.setdefault(partner, []).append(name)

        def check(partner: str, call: int, given: Batch, returned: Any) -> None:
            wanted = [name for name in names.get(partner, ()) if (name, call) not in self.hosts]
            if not wanted:
                self.reader.pass_over()
            for name in wanted:
                for place, output in self.reader.outputs_in(name, call, self.actual_modules[partner], returned):
                    if place in waiting:
                        stats = self._compare(place, waiting.pop(place), output)
                        compared.append(Compared(place, output.array.data.shape, stats, output.scale))
                    else:
                        self.unmatched[place] = ONLY_ACTUAL

        watch.run(batch, check)
        # Not during the pass: between layers the caches are cold, and Python takes several times as long.
        self.errors.add(compared)
        self.unmatched |= dict.fromkeys(waiting, ONLY_REFERENCE)

    def _compare(self, place: OutputKey, kept: Output, output: Output) -> ErrorStats:
        """A block that returns its last module's output gives the same pair again, which is compared only once."""
        if self.last_compared is not None:
            last_kept, last_output, stats = self.last_compared
            if last_kept is kept and last_output is output:
                return stats
        what = f"the output of {place.name or 'the model'}"
        stats = compare_named(kept.array, output.array, what, _LABELS)
        self.last_compared = (kept, output, stats)
        return stats

    def rows(self) -> list[Row]:
        last_guests = {host: guest for guest, host in self.hosts.items()}
        rows = []
        for place in self.errors.of:
            name, call, _ = place
            row = self.errors.row(place, "output", self.pairs[name])
            if guest := last_guests.get((name, call or 0)):
                row["compared_with"] = guest[0]
            rows.append(row)
        return rows

    def skipped(self) -> list[Row]:
        fused = {guest: host for (guest, _), (host, _) in self.hosts.items()}
        skipped = [
            {"name": guest, "reason": "fused into an earlier module", "into": host} for guest, host in fused.items()
        ]
        skipped += [entry for entry in self.unpaired if entry["name"] not in fused]
        skipped += [{**place._asdict(), "reason": reason} for place, reason in self.unmatched.items()]
        accounted = {name for name, _, _ in (*self.errors.of, *self.unmatched)} | fused.keys()
        for name in self.pairs:
            if name not in accounted and not isinstance(self.reference_modules[name], nn.ModuleList | nn.ModuleDict):
                reason = "no floating output" if name in self.called else "not observed"
                skipped.append({"name": name, "reason": reason})
        return skipped

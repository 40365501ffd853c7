"""What a run of a GGUF on text will do, and what that will take."""

from typing import NamedTuple

from fewbits._engines.memory import Needs
from fewbits._engines.run_options import RunOptions
from fewbits._engines.samples import Tokens, TokenSamples
from fewbits._progress import Stage, is_watched
from fewbits._text.sources import HELD_BACK


class Workload(NamedTuple):
    stages: tuple[Stage, ...]
    #: The samples that are calibrated on, those that probes are taken from, and those that are scored.
    samples: int
    probed_samples: int
    scored_samples: int
    length: int
    #: The files that are scored against the original.
    scored_files: int
    #: The quantized models that are calibrated together.
    rungs: int
    #: GPTQ's first sweep and its refinements, and where they run.
    sweeps: int
    device: str | None
    #: Timing the solver imports torch, which is not worth it if nobody sees the estimate.
    times_solver: bool
    #: What else the run writes where its activations wait.
    more_disk: float


class Estimate(NamedTuple):
    seconds: dict[Stage, float]
    needs: Needs


def workload_of(run: RunOptions, from_files: TokenSamples[Tokens], own_samples: int) -> Workload:
    file_samples, length = from_files.tokens.shape
    samples = file_samples + own_samples
    scored = HELD_BACK if run.calibrates else samples
    return Workload(
        stages=run.stages,
        samples=samples,
        probed_samples=min(samples, run.most_observed or samples),
        scored_samples=scored if run.evaluation is None else run.evaluation.samples,
        length=length,
        scored_files=run.scored_files,
        rungs=run.rungs,
        sweeps=run.sweeps,
        device=run.device,
        times_solver=is_watched(),
        more_disk=run.more_disk - run.resumed_bytes(from_files.tokens),
    )

"""Estimating the solver's time: a corner of a Hessian and of a weight is timed, and scaled by the model's counts."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from fewbits._engines.precision import gains_from_bfloat16
from fewbits._formats import Scheme
from fewbits._ops.feedback import PANEL, Panel, round_panel
from fewbits._ops.products import product

#: The size of a piece: enough that the fixed cost of a call does not pass for the rate.
TIMED_TOKENS = 512
_HESSIAN_WIDTH = 1024
_PANEL_ROWS = 1024
#: Rounding is timed only if there are more panels than this, since it may have to compile a kernel.
_FEWEST_PANELS = 16
#: A piece that takes fewer seconds than this is run again, since its first run is mostly setting up.
_SHORT = 0.25


class SolverPace(NamedTuple):
    """Seconds a multiplication, in a product of matrices."""

    in_float32: float
    #: As the solver takes most, and as the layers do.
    in_solver: float
    in_layers: float


@dataclass
class SolverCounts:
    """Over all the projections."""

    #: Multiplications for each token: to sum the Hessians, the repairs, and the gradients' moments.
    hessians: float = 0
    repairs: float = 0
    gradient_moments: float = 0
    #: The cubes of the Hessians' widths.
    cubes: float = 0
    #: Multiplications that are done once to apply the repairs, and to feed every error to every column.
    repair_steps: float = 0
    feedback: float = 0
    #: The values that are rounded in each sweep.
    values: float = 0

    def add_inputs(self, matrices: int, inputs: int, outputs: int, share_of_tokens: float) -> None:
        """Count the work that projections with one input share."""
        # A repair is as wide as the inputs, or as the outputs if those are fewer.
        repair_width = min(inputs, outputs)
        self.hessians += share_of_tokens * matrices * inputs**2 / 2
        self.repairs += share_of_tokens * matrices * inputs * repair_width
        self.cubes += matrices * inputs**3
        self.repair_steps += matrices * inputs**2 * repair_width

    def add_weight(self, values: int, inputs: int) -> None:
        self.values += values
        self.feedback += values * inputs


def seconds_to_solve(counts: SolverCounts, pace: SolverPace, tokens: int, sweeps: int, device: torch.device) -> float:
    observing = counts.hessians * pace.in_solver + counts.repairs * pace.in_layers
    factoring = counts.cubes / 6 * pace.in_float32
    # Each sweep takes half of the feedback's products, and the second takes them all.
    halves = sweeps + 1 if sweeps > 1 else 1
    products = (counts.repair_steps + counts.feedback * halves / 2) * pace.in_solver
    return tokens * observing + factoring + products + sweeps * _seconds_to_round(counts.values, device)


def time_solver(widest: int, device: torch.device) -> SolverPace:
    width = min(widest, _HESSIAN_WIDTH)

    def time_product(multiply: Callable[[torch.Tensor, torch.Tensor], object], dtype: torch.dtype) -> float:
        inputs = torch.ones(TIMED_TOKENS, width, dtype=dtype)
        multiply(inputs.T, inputs)  # This may compile a kernel.
        return seconds_of(lambda: multiply(inputs.T, inputs), device) / (TIMED_TOKENS * width**2)

    in_float32 = time_product(torch.matmul, torch.float32)
    in_solver = time_product(product, torch.float32)
    in_layers = time_product(torch.matmul, torch.bfloat16) if gains_from_bfloat16(device) else in_solver
    return SolverPace(in_float32, in_solver, in_layers)


def _seconds_to_round(values: float, device: torch.device) -> float:
    """Time GPTQ's kernel on one panel. A plan may not have chosen its schemes yet, so int4 stands for them all.

    An export adds what lattices take beyond that.
    """
    panels = values / (PANEL * _PANEL_ROWS)
    if panels <= _FEWEST_PANELS:
        return 0.0
    block = 32
    blocks = PANEL // block
    scheme = Scheme(f"int4:block={block}", scale="search")
    weights = torch.randn(PANEL, _PANEL_ROWS, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    panel = Panel(
        weights=weights,
        targets=weights.clone(),
        feedback=torch.zeros(PANEL, PANEL),
        factors=torch.eye(block).repeat(blocks, 1, 1),
        errors=torch.zeros_like(weights),
        codes=torch.zeros_like(weights, dtype=torch.uint8),
        scales=torch.zeros(blocks, _PANEL_ROWS, dtype=torch.int32),
    )
    run = partial(round_panel, panel, scheme, 1.0, is_first=True)
    run()  # This may compile the kernel.
    return panels * seconds_of(run, device)


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    first = _seconds_once(run, device)
    if first >= _SHORT:
        return first
    return min(first, _seconds_once(run, device))


def _seconds_once(run: Callable[[], object], device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    run()
    _wait_for(device)
    return time.perf_counter() - start


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""The CPU's kernels, on NumPy arrays."""

from fewbits._kernels.arithmetic.curves import curve_of
from fewbits._kernels.arithmetic.feedback import PANEL
from fewbits._kernels.arithmetic.samples import LARGEST_RATE
from fewbits._kernels.arithmetic.vector import LANES
from fewbits._kernels.cpu.binary_search import KEYS_PER_TASK, arrange, search_kernels, searchsorted
from fewbits._kernels.cpu.casting import cast
from fewbits._kernels.cpu.comparing import compare
from fewbits._kernels.cpu.feedback import packed_codes, round_panel
from fewbits._kernels.cpu.losses import (
    MOST_QUICK,
    elementwise_loss,
    is_ordinary_factor,
    loss_gradients,
    quick_gradients,
    quick_sum,
    reduced_loss,
)
from fewbits._kernels.cpu.pool import num_threads, run_large, set_num_threads
from fewbits._kernels.cpu.quantizing import (
    dequantize,
    fake_quantize,
    largest_finite,
    measure,
    measure_together,
    quantize,
    shared_scale,
)
from fewbits._kernels.cpu.records import sub_block_numbers, to_records
from fewbits._kernels.cpu.sampling import sample
from fewbits._kernels.cpu.simd import cache_folder, processor
from fewbits._kernels.jobs import Job, Packed, Panel

__all__ = [
    "KEYS_PER_TASK",
    "LANES",
    "LARGEST_RATE",
    "MOST_QUICK",
    "PANEL",
    "Job",
    "Packed",
    "Panel",
    "arrange",
    "cache_folder",
    "cast",
    "compare",
    "curve_of",
    "dequantize",
    "elementwise_loss",
    "fake_quantize",
    "is_ordinary_factor",
    "largest_finite",
    "loss_gradients",
    "measure",
    "measure_together",
    "num_threads",
    "packed_codes",
    "processor",
    "quantize",
    "quick_gradients",
    "quick_sum",
    "reduced_loss",
    "round_panel",
    "run_large",
    "sample",
    "search_kernels",
    "searchsorted",
    "set_num_threads",
    "shared_scale",
    "sub_block_numbers",
    "to_records",
]

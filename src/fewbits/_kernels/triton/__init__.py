"""The Triton kernels for NVIDIA and AMD GPUs, traced from the same arithmetic as the CPU's."""

from fewbits._kernels.triton.binary_search import searchsorted
from fewbits._kernels.triton.casting import cast
from fewbits._kernels.triton.comparing import compare
from fewbits._kernels.triton.feedback import round_panel
from fewbits._kernels.triton.launching import IS_INTERPRETED
from fewbits._kernels.triton.losses import elementwise_loss, loss_gradients, reduced_loss
from fewbits._kernels.triton.quantizing import dequantize, fake_quantize, measure, quantize, tensor_scale
from fewbits._kernels.triton.sampling import sample

__all__ = [
    "IS_INTERPRETED",
    "cast",
    "compare",
    "dequantize",
    "elementwise_loss",
    "fake_quantize",
    "loss_gradients",
    "measure",
    "quantize",
    "reduced_loss",
    "round_panel",
    "sample",
    "searchsorted",
    "tensor_scale",
]

"""Decode gpt-oss's stacks of MXFP4 experts."""

from typing import Any

from fewbits._checkpoints.decoders.parts import decoded_tensor, row_bytes
from fewbits._checkpoints.tensor import Tensor
from fewbits._ops import Quantized, dequantize


def decoded_experts(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Return the stack as transformers loads it, [experts, in, out]. It is stored as [experts, out, blocks, 16]."""
    if len(codes.shape) != 4 or codes.shape != (*scales.shape, 16):
        raise ValueError(f"{codes.name} has the shape {codes.shape}, but its scales {scales.shape}")
    experts, outputs, blocks, _ = codes.shape
    inputs = 32 * blocks

    def decode(start: int, stop: int) -> Any:
        count = stop - start
        packed = codes.rows(start, stop).data.reshape(count, outputs, 16 * blocks)
        quantized = Quantized(packed, row_bytes(scales, start, stop), shape=(count, outputs, inputs), scheme="mxfp4")
        return dequantize(quantized).swapaxes(1, 2)

    return decoded_tensor(name, (experts, inputs, outputs), decode)

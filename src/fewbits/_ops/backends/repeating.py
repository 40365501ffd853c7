"""The Triton backend's fast path: a call like an earlier one repeats that one's recorded launches."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from fewbits._arrays import plain_address
from fewbits._kernels.triton.recording import Recorder, Recording, recorder

_PLAIN = torch.Tensor, torch.nn.Parameter
_MOST_RECORDINGS = 1024
#: With what rebuilds the result from its tensors. None for a call that cannot be repeated.
_recordings: dict[Hashable, tuple[Recording, Callable[[list[Any]], Any]] | None] = {}


def repeated(function: Callable[..., Any], operands: Sequence[Any], *options: Any) -> Any:
    """`function(*operands, *options)`, which must read no value on the host, draw no seed, change no operand, and
    record no gradient.

    An operand is a tensor, a `Quantized` or None. The result is a tensor, a list of them, or a `Quantized`.
    """
    key, tensors, addresses = list[Any]((function, options)), [], []
    for operand in operands:
        if operand is None:
            key.append(())
            continue
        is_whole = type(operand) in _PLAIN or not hasattr(operand, "_taken_apart")
        parts, description = ((operand,), None) if is_whole else operand._taken_apart()
        key.append(description)
        for tensor in parts:
            if type(tensor) not in _PLAIN or not (address := plain_address(tensor, True)):
                return function(*operands, *options)
            key += tensor.dtype, tensor.shape, tensor.device, address & 15
            tensors.append(tensor)
            addresses.append(address)
    try:
        known = _recordings[found := tuple(key)]
    except KeyError:
        return _record(found, tensors, lambda: function(*operands, *options))
    except TypeError:  # An option is of a kind that the function will refuse.
        known = None
    if known is None or (results := known[0].repeat(addresses, tensors[0].get_device())) is None:
        return function(*operands, *options)
    return known[1](results)


def _record(key: Hashable, tensors: list[Any], call: Callable[[], Any]) -> Any:
    token = recorder.set(active := Recorder(tensors))
    try:
        # Tensors that are made in inference mode do not count the writes to them.
        with torch.inference_mode(False), torch.no_grad():
            result = call()
    finally:
        recorder.reset(token)
    rebuild: Callable[[list[Any]], Any]
    if isinstance(result, torch.Tensor):
        results, rebuild = [result], itemgetter(0)
    elif isinstance(result, list):
        results, rebuild = result, list
    else:
        results, description = result._taken_apart()
        rebuild = partial(type(result)._put_together, description)
    if len(_recordings) >= _MOST_RECORDINGS:
        _recordings.clear()
    recording = active.finish(results)
    _recordings[key] = None if recording is None else (recording, rebuild)
    return result

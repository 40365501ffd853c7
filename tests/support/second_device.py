"""A second torch device, which stands in for a GPU. Its tensors hold real values, in CPU tensors that they hide.

It notes whatever CUDA would refuse: an operation on tensors of both devices. It also notes each copy between them, and
any product that a GPU would make in TF32. It has neither CUDA's own operations nor its autocast.

A device cannot be taken out of torch again, so `install` is for a process of its own.
"""

import traceback
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch.utils import backend_registration

NAME = "second"
CPU = torch.device("cpu")
aten = torch.ops.aten

#: These take indices from the CPU.
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_COPIES = {aten.copy_.default, aten._to_copy.default}
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.addmm, aten.addmm_, aten.baddbmm}
#: torch makes every other new tensor with one of these.
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
)


@dataclass
class Log:
    """Entries name the source files that were running, the innermost last."""

    faults: set[str] = field(default_factory=set)
    #: Each copy to the CPU, with its shape.
    to_host: list[tuple[tuple[str, ...], tuple[int, ...]]] = field(default_factory=list)
    products: int = 0
    panels: int = 0

    def take(self):
        taken = Log(**vars(self))
        self.__init__()
        return taken

    def extend(self, other):
        self.faults |= other.faults
        self.to_host += other.to_host
        self.products += other.products
        self.panels += other.panels

    def copies_within(self, file):
        return [shape for files, shape in self.to_host if file in files]


LOG = Log()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, hidden):
        layout = {"strides": hidden.stride(), "storage_offset": hidden.storage_offset(), "dtype": hidden.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, hidden.shape, device=torch.device(NAME, 0), **layout)
        tensor.hidden = hidden
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        operands = list(_tensors_in((*arguments, *keywords.values())))
        _note(operation, operands)

        if operation is aten.histc.default:  # Only a GPU's takes integers.
            return OnDevice(operation(operands[0].hidden.float(), *arguments[1:], **keywords))
        target = keywords.get("device")
        if target is not None and target.type == NAME:
            keywords = keywords | {"device": CPU}
        result = operation(*_hidden(arguments), **{key: _hidden(value) for key, value in keywords.items()})
        if target is not None and target.type != NAME:
            if operation in _COPIES and target == CPU:
                _note_copy(result)
            return result
        return _shown(result, operands if operation._schema.is_mutable else [])

    def __repr__(self):
        return f"{self.hidden} on {NAME}"

    def tolist(self):
        return self.hidden.tolist()

    def numpy(self, **_):
        raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy")

    # torch takes a sparse tensor of this class for a dense one.
    def coalesce(self):
        return OnDevice(self.hidden.coalesce())

    def indices(self):
        return OnDevice(self.hidden.indices())

    def values(self):
        return OnDevice(self.hidden.values())

    def data_ptr(self):
        return self.hidden.data_ptr()

    def untyped_storage(self):
        return self.hidden.untyped_storage()


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _hidden(value):
    if isinstance(value, list | tuple):
        return [_hidden(each) for each in value]
    return value.hidden if isinstance(value, OnDevice) else value


def _shown(result, written):
    """An operation in place returns its own operand."""
    if isinstance(result, list | tuple):
        return type(result)([_shown(each, written) for each in result])
    if not isinstance(result, torch.Tensor):
        return result
    for operand in written:
        if _hidden(operand) is result:
            if operand.shape != result.shape or operand.stride() != result.stride():
                _set_shape(operand, result)
            return operand
    return OnDevice(result)


def _set_shape(tensor, like):
    with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
        storage = torch.Tensor.untyped_storage(OnDevice(like))
        aten.set_.source_Storage_storage_offset(tensor, storage, like.storage_offset(), like.shape, like.stride())


def _note(operation, operands):
    first = operands[0]
    if operation is aten.copy_.default:
        if first.is_cpu:
            _note_copy(first)
    elif operation in _INDEXING:
        if first.is_cpu:
            _note_fault(f"{operation} indexes a CPU tensor from the device")
    elif any(each.is_cpu and each.ndim for each in operands) or (first.is_cpu and operation._schema.is_mutable):
        _note_fault(f"{operation} mixes devices")

    if operation.overloadpacket in _PRODUCTS:
        LOG.products += 1
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            _note_fault(f"{operation} is in TF32")


def _note_fault(fault):
    """An exception in a backward pass's hook would abort the process."""
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)]
    ours = [place for place in places if "/fewbits/" in place or "/transformers/" in place]
    LOG.faults.add(f"{fault}, at {ours[:2]}")


def _note_copy(tensor):
    files = [frame.f_code.co_filename.rpartition("/")[2] for frame, _ in traceback.walk_stack(None)]
    LOG.to_host.append((tuple(dict.fromkeys(files)), tuple(tensor.shape)))


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


@cache
def install():
    """Give torch the device."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    for factory in _FACTORIES:
        library.impl(factory, partial(_make, factory), "PrivateUse1")
    torch.tensor = partial(_from_data, torch.tensor)
    torch.as_tensor = partial(_from_data, torch.as_tensor)
    return library


def _make(factory, *arguments, **keywords):
    return OnDevice(factory(*arguments, **keywords | {"device": CPU, "pin_memory": False}))


def _from_data(make, data, dtype=None, device=None, **keywords):
    """torch builds such a tensor where a subclass has no say."""
    device = device or torch.empty(0).device
    if isinstance(data, OnDevice):
        return data.to(device, dtype)
    return make(data, dtype=dtype, device=CPU, **keywords).to(device)

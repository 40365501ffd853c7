"""Having ggml run a stretch of llama.cpp's graph, on one sample after another.

llama.cpp itself takes a batch from the first layer to the last. Cut into stretches, all samples can pass one weight
before any reaches the next, in memory that grows with neither their number nor the model's depth.
"""

import ctypes
import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp import ggml
from fewbits._engines.llama_cpp.graph import Graph, Operand, Operation
from fewbits._engines.llama_cpp.lanes import Content, ContentFolder, Lane
from fewbits._engines.llama_cpp.process import LlamaCppError
from fewbits._kernels.cpu.pool import num_threads

_SET_THREADS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)


class Replacement(NamedTuple):
    """Another weight of the same shape, in any of ggml's types."""

    type: int
    content: Content


class Replay:
    def __init__(self, graph: Graph, folder: ContentFolder, backends: Sequence[int]) -> None:
        self.graph = graph
        self.folder = folder
        self._backends = (ctypes.c_void_p * len(backends))(*backends)

    def advance(
        self,
        lanes: Sequence[Lane],
        places: range,
        replaced: Mapping[Operand, Replacement] = {},
        given: Mapping[int, Content] = {},
    ) -> None:
        """Take each lane past the operations at these places.

        Some of their weights may be `replaced`, and some of their results `given`.
        """
        for lane in lanes:
            lane.update(given)
        operations = [self.graph.operations[place] for place in places]
        operations = [operation for operation in operations if operation.result.storage not in given]
        if not operations or not lanes:
            return
        with ExitStack() as resources:
            subgraph = _Subgraph(self.graph, operations, places.stop, replaced, resources)
            # A scheduler that had seen another graph with as many nodes would keep that one's plan of memory.
            capacity = _tensor_count(operations)
            scheduler = ggml.new_scheduler(self._backends, None, len(self._backends), capacity, False, True)
            resources.callback(ggml.free_scheduler, scheduler)
            if not ggml.allocate_graph(scheduler, subgraph.pointer):
                raise MemoryError
            for lane in lanes:
                subgraph.load(lane)
                if ggml.compute_graph(scheduler, subgraph.pointer) != 0:
                    raise LlamaCppError("llama.cpp failed to compute a layer of the model")
                for storage, data in subgraph.results():
                    lane[storage] = self.folder.put(data)
                for storage in [each for each in lane if not self.graph.is_needed(each, places.stop)]:
                    del lane[storage]


@contextmanager
def replaying(graph: Graph, folder: ContentFolder) -> Iterator[Replay]:
    """As in llama.cpp, ggml's scheduler gives the products to any GPU, and what that lacks to the CPU."""
    devices = [ggml.device(number) for number in range(ggml.device_count())]
    kinds = (ggml.GPU, ggml.INTEGRATED_GPU, ggml.ACCELERATOR, ggml.CPU)
    by_priority = [device for kind in kinds for device in devices if ggml.device_kind(device) == kind]
    with ExitStack() as resources:
        backends = []
        for device in by_priority:
            backend = ggml.new_backend(device, None)
            if backend:
                resources.callback(ggml.free_backend, backend)
                _set_threads(device, backend)
                backends.append(backend)
        yield Replay(graph, folder, backends)


def _set_threads(device: int, backend: int) -> None:
    if function := ggml.registry_function(ggml.device_registry(device), b"ggml_backend_set_n_threads"):
        _SET_THREADS(function)(backend, num_threads())


def _tensor_count(operations: Sequence[Operation]) -> int:
    """Bound the tensors that stand for these: a storage and a view for each source and result."""
    return 2 * sum(1 + len([*operation.storages_read()]) for operation in operations)


class _Subgraph:
    """A ggml graph of some operations, up to the cut at `end`. It lasts as long as `resources`."""

    def __init__(
        self,
        graph: Graph,
        operations: Sequence[Operation],
        end: int,
        replaced: Mapping[Operand, Replacement],
        resources: ExitStack,
    ) -> None:
        self._graph = graph
        self._replaced = replaced
        self._resources = resources
        self._tensors: dict[int, int] = {}
        #: The memory of the storages that come from a lane.
        self._inputs: dict[int, NDArray[np.uint8]] = {}

        count = _tensor_count(operations)
        size = count * ggml.tensor_overhead() + ggml.graph_overhead(count, False)
        self._context = ggml.init(ggml.ContextParameters(size, None, True))
        resources.callback(ggml.free, self._context)
        self.pointer: int = ggml.new_graph(self._context, count, False)
        for operation in operations:
            ggml.add_to_graph(self.pointer, self._node(operation))

        written = {operation.result.storage for operation in operations}
        self._outputs = [storage for storage in written if graph.is_needed(storage, end)]
        for storage in self._outputs:
            # Otherwise its memory is used again, or it is fused away.
            ggml.tensor_at(self._tensors[storage]).flags |= ggml.OUTPUT

    def load(self, lane: Lane) -> None:
        for storage, memory in self._inputs.items():
            # Unbuffered, a read would stop at 2 GB.
            with lane[storage].path.open("rb") as file:
                file.readinto(memory.data)

    def results(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        for storage in self._outputs:
            data = np.empty(self._graph.storages[storage].nbytes, np.uint8)
            ggml.read_tensor(self._tensors[storage], data.ctypes.data, 0, len(data))
            yield storage, data

    def _node(self, operation: Operation) -> int:
        if operation.is_in_place:
            address = self._view(operation.result)
        else:
            address = self._new_tensor(operation.result.type, operation.result.shape)
            ggml.tensor_at(address).nb[:] = operation.result.strides
            self._tensors[operation.result.storage] = address
        node = ggml.tensor_at(address)
        node.op = operation.code
        node.src[:] = [None if source is None else self._source(source) for source in operation.sources]
        ctypes.memmove(node.op_params, operation.parameters, len(operation.parameters))
        return address

    def _source(self, operand: Operand) -> int:
        if replacement := self._replaced.get(operand):
            address = self._new_tensor(replacement.type, operand.shape)
            ggml.set_buffer_usage(self._place(address, replacement.content.mapped()), ggml.WEIGHTS)
            return address
        if operand == self._graph.storages[operand.storage].whole:
            return self._storage(operand.storage)
        return self._view(operand)

    def _view(self, operand: Operand) -> int:
        address: int = ggml.view_1d(self._context, self._storage(operand.storage), 0, operand.offset)
        view = ggml.tensor_at(address)
        view.type = operand.type
        view.ne[:] = operand.shape
        view.nb[:] = operand.strides
        return address

    def _storage(self, number: int) -> int:
        storage = self._graph.storages[number]
        if storage.weight_address is not None:
            return storage.weight_address
        if number not in self._tensors:
            address = self._new_tensor(storage.whole.type, storage.whole.shape)
            ggml.tensor_at(address).nb[:] = storage.whole.strides
            # A mapping is aligned as ggml wants, and is given back to the system whole.
            memory = np.frombuffer(mmap.mmap(-1, max(1, storage.nbytes)), np.uint8)
            self._place(address, memory)
            self._inputs[number] = memory
            self._tensors[number] = address
        return self._tensors[number]

    def _new_tensor(self, type: int, shape: Sequence[int]) -> int:
        address: int = ggml.new_tensor(self._context, type, len(shape), (ctypes.c_int64 * len(shape))(*shape))
        return address

    def _place(self, tensor: int, memory: NDArray[Any]) -> int:
        """Put a tensor in this memory, and return the buffer that stands for it."""
        buffer: int = ggml.buffer_from_memory(memory.ctypes.data, memory.nbytes)
        self._resources.callback(_free_buffer, buffer, memory)
        ggml.place_tensor(buffer, tensor, memory.ctypes.data)
        return buffer


def _free_buffer(buffer: int, memory: NDArray[Any]) -> None:
    """`memory` is an argument so that it lasts until then."""
    ggml.free_buffer(buffer)

"""Taking the graph from llama.cpp, through its eval callback.

llama.cpp builds the graph and fills in a sample's inputs as usual. The callback notes each node, and has it skipped.
"""

import ctypes
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp import ggml
from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.graph import Graph, Operand, Operation, Storage
from fewbits._engines.llama_cpp.lanes import Content, ContentFolder, Lane
from fewbits._engines.llama_cpp.model import Context, Model, context_for, llama_cpp, loaded_model
from fewbits._engines.llama_cpp.process import LlamaCppError

_VIEWS = ("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
#: What llama.cpp calls the node that it reads, in every architecture.
_LOGITS = b"result_output"
_EMBEDDINGS = b"result_embd_pooled"
_NO_DEVICES = (ctypes.c_void_p * 1)()


def mapped_model(file: GgufFile) -> AbstractContextManager[Model]:
    """Load a model whose weights stay in the file, as they are stored. A replay sends each to a GPU in its turn."""
    return loaded_model(
        file.path,
        file.label,
        devices=ctypes.addressof(_NO_DEVICES),
        n_gpu_layers=0,
        load_mode=llama_cpp.LLAMA_LOAD_MODE_MMAP,
        use_extra_bufts=False,
    )


def captured(
    model: Model, embeds: bool, tokens: NDArray[Any], folder: ContentFolder, prompt_length: int = 0
) -> tuple[Graph, list[Lane]]:
    """Return the graph for samples of this length, and each sample's lane before its first operation.

    llama.cpp itself runs each sample's first `prompt_length` tokens. The graph goes on from the cache that they leave.
    """
    nodes: list[int] = []
    is_capturing = False

    def on_node(address: int, is_asking: bool, _: object) -> bool:
        node = ggml.tensor_at(address)
        # A graph may hold branches that this batch does not take.
        if is_capturing and node.flags & ggml.COMPUTE:
            node.flags &= ~ggml.COMPUTE
            nodes.append(address)
        return False

    def nodes_of(run: Callable[[], None]) -> list[int]:
        nonlocal is_capturing
        nodes.clear()
        is_capturing = True
        run()
        is_capturing = False
        # llama.cpp uses the graph again for the next sample.
        for address in nodes:
            ggml.tensor_at(address).flags |= ggml.COMPUTE
        return nodes

    # Most inputs, and the empty cache, are the same for every sample.
    contents: dict[bytes, Content] = {}

    def keep(data: NDArray[np.uint8]) -> Content:
        digest = hashlib.sha256(data.data).digest()
        if digest not in contents:
            contents[digest] = folder.put(data)
        return contents[digest]

    graph: Graph | None = None
    lanes = []
    callback = llama_cpp.ggml_backend_sched_eval_callback(on_node)
    with _context(model, embeds, tokens.shape[1], cb_eval=callback) as context:
        for sample in tokens:
            reader = _GraphReader(keep)
            for run in _passes(context, sample, prompt_length):
                reader.read(nodes_of(run))
            found = reader.graph(embeds, len(sample) - prompt_length, model.label)
            graph = graph or found
            if found != graph:
                raise LlamaCppError(f"llama.cpp builds another graph of {model.label} for each text")
            lanes.append(reader.lane)
    assert graph is not None
    graph = graph.pruned()
    return graph, [{storage: lane[storage] for storage in lane if graph.is_needed(storage, 0)} for lane in lanes]


def own_output(model: Model, embeds: bool, sample: NDArray[Any]) -> NDArray[np.float32]:
    """Return what llama.cpp gives when it runs the graph itself."""
    with _context(model, embeds, len(sample)) as context:
        for run in _passes(context, sample):
            run()
        return (context.embeddings if embeds else context.logits)(len(sample)).copy()


@contextmanager
def _context(model: Model, embeds: bool, length: int, **settings: Any) -> Iterator[Context]:
    if embeds:
        settings |= {"embeddings": True, "pooling_type": llama_cpp.LLAMA_POOLING_TYPE_NONE}
    with context_for(model, length, **settings) as context:
        yield context


def _passes(context: Context, sample: NDArray[Any], prompt_length: int = 0) -> Iterator[Callable[[], None]]:
    """A model with an encoder and a decoder reads the sample, and then writes it again."""
    model = context.model.pointer
    tokens = sample[None]
    context.clear()
    if llama_cpp.llama_model_has_encoder(model):
        yield lambda: context.encode(tokens)
    if llama_cpp.llama_model_has_decoder(model):
        if prompt_length:
            context.decode(tokens[:, :prompt_length], outputs=np.arange(prompt_length) == prompt_length - 1)
        yield lambda: context.decode(tokens[:, prompt_length:], prompt_length)


class _GraphReader:
    def __init__(self, keep: Callable[[NDArray[np.uint8]], Content]) -> None:
        self.lane: Lane = {}
        self._keep = keep
        self._storages: list[Storage] = []
        self._operations: list[Operation] = []
        self._named: dict[bytes, Operand] = {}
        self._storage_at: dict[int, int] = {}
        self._encoder_output: Operand | None = None

    def read(self, nodes: list[int]) -> None:
        """Add the nodes of one pass. Their addresses mean nothing in the next."""
        self._encoder_output = self._operations[-1].result if self._operations else None
        self._storage_at = {}
        for address in nodes:
            node = ggml.tensor_at(address)
            kind = ggml.op_name(node.op).decode()
            result = self._operand(address)
            self._named[node.name] = result
            if kind not in _VIEWS:
                sources = tuple(self._operand(source) if source else None for source in node.src)
                is_in_place = node.view_src is not None
                self._operations.append(Operation(kind, node.op, bytes(node.op_params), sources, result, is_in_place))

    def graph(self, embeds: bool, tokens: int, label: str) -> Graph:
        if not self._operations:
            raise LlamaCppError(f"llama.cpp computes nothing when it runs {label}")
        output = self._named.get(_EMBEDDINGS if embeds else _LOGITS, self._operations[-1].result)
        return Graph(self._storages, self._operations, output, embeds, tokens)

    def _operand(self, address: int) -> Operand:
        tensor = ggml.tensor_at(address)
        owner = tensor.view_src or address
        if owner not in self._storage_at:
            self._storage_at[owner] = self._new_storage(owner)
        return Operand(self._storage_at[owner], tensor.view_offs, tensor.type, tuple(tensor.ne), tuple(tensor.nb))

    def _new_storage(self, address: int) -> int:
        tensor = ggml.tensor_at(address)
        number = len(self._storages)
        whole = Operand(number, 0, tensor.type, tuple(tensor.ne), tuple(tensor.nb))
        is_leaf = tensor.op == 0
        is_weight = is_leaf and bool(tensor.buffer) and ggml.buffer_usage(tensor.buffer) == ggml.WEIGHTS
        nbytes = ggml.nbytes(address)
        if is_leaf and not is_weight:
            # llama.cpp copies an encoder's output into this input of the decoder.
            if (given := self._encoder_output) is not None and whole._replace(storage=given.storage) == given:
                return given.storage
            data = np.zeros(nbytes, np.uint8)
            if tensor.data:
                ggml.read_tensor(address, data.ctypes.data, 0, nbytes)
            self.lane[number] = self._keep(data)
        name = tensor.name.decode(errors="replace") if is_weight else ""
        self._storages.append(Storage(name, whole, nbytes, address if is_weight else None))
        return number

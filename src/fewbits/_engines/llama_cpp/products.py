"""Where a graph uses the model's weights: in products with activations, and in lookups of rows."""

import math
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.read import scale_name
from fewbits._engines.llama_cpp.graph import Graph, Operand
from fewbits._engines.llama_cpp.lanes import DTYPES, Lane, values_of


class Product(NamedTuple):
    """The weight is one matrix, or a stack with one for each expert or for each attention head."""

    place: int
    name: str
    weight: Operand
    inputs: Operand
    #: For experts: which of them each token chose.
    choices: Operand | None
    outputs: Operand

    @property
    def columns(self) -> int:
        return self.weight.shape[0]

    @property
    def rows(self) -> int:
        """Those of one matrix."""
        return self.weight.shape[1]

    @property
    def matrices(self) -> int:
        return self.weight.shape[2]

    def rows_of(self, matrix: int) -> range:
        return range(matrix * self.rows, (matrix + 1) * self.rows)

    def inputs_in(self, lane: Lane) -> NDArray[Any]:
        """Return the input of each output vector, as [..., columns]. A token's experts may share theirs."""
        return np.broadcast_to(values_of(self.inputs, lane), (*self._vectors, self.columns))

    def matrices_in(self, lane: Lane) -> NDArray[Any]:
        """Return the matrix that each of those inputs meets."""
        if self.choices is not None:
            return values_of(self.choices, lane).reshape(self._vectors)
        heads = self._vectors[1]
        return np.broadcast_to(np.arange(heads)[:, None] // (heads // self.matrices), self._vectors)

    def by_input(self, by_token: NDArray[Any]) -> NDArray[Any] | None:
        """Give each of those inputs its token's value. Return None if the inputs do not go by token."""
        # Experts have the tokens on their middle axis, and all else usually on the last.
        for axis in (1, 2, 0) if self.choices else (2, 1, 0):
            if self._vectors[axis] == len(by_token):
                shape = [len(by_token) if each == axis else 1 for each in range(3)]
                return np.broadcast_to(by_token.reshape(shape), self._vectors)
        return None

    @property
    def _vectors(self) -> tuple[int, ...]:
        return self.outputs.shape[:0:-1]


class Lookup(NamedTuple):
    place: int
    name: str
    indices: Operand
    outputs: Operand


def products_in(graph: Graph, source: Checkpoint, names: Collection[str]) -> list[Product]:
    """List the products with these weights in the order that they run. Those with a part of a weight are left out."""
    stored = {storage.name for storage in graph.storages}
    products = []
    for place, operation in enumerate(graph.operations):
        if operation.kind not in ("MUL_MAT", "MUL_MAT_ID"):
            continue
        weight = operation.source(0)
        inputs = operation.source(1)
        name = graph.storages[weight.storage].name
        # The source's values hold NVFP4's tensor scale, which the graph applies after the product.
        is_scaled_later = scale_name(name) in stored and scale_name(name) not in source
        if name in names and _is_whole(graph, weight) and inputs.type in DTYPES and not is_scaled_later:
            products.append(Product(place, name, weight, inputs, operation.sources[2], operation.result))
    return products


def groups_of(products: Iterable[Product]) -> list[list[Product]]:
    """Group the products that share their inputs, in their order. A weight counts where it is first used."""
    groups: dict[Hashable, list[Product]] = {}
    seen = set()
    for product in products:
        if product.name not in seen:
            seen.add(product.name)
            groups.setdefault((product.inputs, product.choices, product.matrices), []).append(product)
    return [*groups.values()]


def lookups_in(graph: Graph, names: Collection[str]) -> list[Lookup]:
    lookups = []
    for place, operation in enumerate(graph.operations):
        if operation.kind != "GET_ROWS":
            continue
        table = operation.source(0)
        name = graph.storages[table.storage].name
        if name in names and _is_whole(graph, table) and table.shape[2] == 1:
            lookups.append(Lookup(place, name, operation.source(1), operation.result))
    return lookups


def head_of(graph: Graph, source: Checkpoint) -> Product | None:
    """Return the product that gives the logits, unless the output is something else."""
    products = products_in(graph, source, source.keys())
    if products and not graph.embeds and products[-1].outputs.shape == graph.output.shape:
        return products[-1]
    return None


def routing_scores(graph: Graph, product: Product) -> Operand | None:
    """Find what the outputs of a token's experts will be multiplied by. It must be known before the product."""
    if product.choices is None:
        return None
    shape = (1, *product.outputs.shape[1:])
    for place in range(product.place, len(graph.operations)):
        operation = graph.operations[place]
        if operation.kind == "MUL" and (factors := operation.source(1)).shape == shape:
            writer = graph.writer_of(factors.storage, place)
            if writer is not None and writer < product.place:
                return factors
    return None


def _is_whole(graph: Graph, operand: Operand) -> bool:
    """Tell whether the operand is all of a weight's rows, in their order."""
    whole = graph.storages[operand.storage].whole
    rows = math.prod(operand.shape[1:3])
    has_all_rows = operand.offset == 0 and operand.shape[0] == whole.shape[0] and rows == math.prod(whole.shape[1:])
    is_in_order = operand.strides[:3] == (*whole.strides[:2], whole.strides[1] * operand.shape[1])
    return graph.is_weight(operand) and has_all_rows and is_in_order

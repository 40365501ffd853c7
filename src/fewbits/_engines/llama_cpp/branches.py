"""Finding the residual stream in a graph, and cutting the graph where a branch joins it.

Whatever a branch computes, it starts from the stream, passes some weights, and is added to the stream again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fewbits._engines.llama_cpp.graph import Graph, Operand, Operation
from fewbits._engines.llama_cpp.products import Product


class Writer(NamedTuple):
    """A product whose outputs reach the stream unchanged, but for a bias and this multiplier."""

    product: Product
    multiplier: float


class Stretch(NamedTuple):
    """The operations of one branch, or those that lie between branches."""

    places: range
    products: list[Product]
    #: Of a branch: the stream at its start and at its end.
    stream_before: Operand | None = None
    stream_after: Operand | None = None
    writer: Writer | None = None


def stretches_of(graph: Graph, products: Sequence[Product]) -> list[Stretch]:
    """Cut the whole graph into consecutive stretches."""
    stretches: list[Stretch] = []

    def add(stop: int) -> None:
        places = range(stretches[-1].places.stop if stretches else 0, stop)
        stretches.append(Stretch(places, [product for product in products if product.place in places]))

    by_place = {product.place: product for product in products}
    for place, stream_place, branch_place in _joins(graph):
        start = stretches[-1].places.stop if stretches else 0
        if stream_place >= start:
            add(stream_place + 1)
        add(place + 1)
        stream = graph.operations[stream_place].result
        writer = _writer(graph, branch_place, by_place)
        if writer is not None and (writer.product.place < start or writer.product.outputs.size != stream.size):
            writer = None
        after = graph.operations[place].result
        stretches[-1] = stretches[-1]._replace(stream_before=stream, stream_after=after, writer=writer)
    add(len(graph.operations))
    return stretches


def _joins(graph: Graph) -> Iterator[tuple[int, int, int]]:
    """Yield the place of each addition to the stream, and those where its stream and its branch were computed."""
    is_product = [
        each.kind in ("MUL_MAT", "MUL_MAT_ID") and graph.is_weight(each.source(0)) for each in graph.operations
    ]
    for place, operation in enumerate(graph.operations):
        width = operation.result.shape[0]
        if operation.kind != "ADD" or operation.result.size != width * graph.tokens:
            continue
        origins = [_origin(graph, operation.source(number), place) for number in (0, 1)]
        if origins[0] is None or origins[1] is None:
            continue
        stream, branch = sorted((origins[0], origins[1]))
        if graph.operations[stream].result.size != operation.result.size or not graph.depends_on(branch, stream):
            continue
        if any(is_product[between] and graph.depends_on(between, stream) for between in range(stream, branch + 1)):
            yield place, stream, branch


def _origin(graph: Graph, operand: Operand, cut: int) -> int | None:
    """Return the place where an operand was computed."""
    place = graph.writer_of(operand.storage, cut)
    if place is not None and _selects_outputs(graph, graph.operations[place]):
        return _origin(graph, graph.operations[place].source(0), place)
    return place


def _selects_outputs(graph: Graph, operation: Operation) -> bool:
    """The last layer goes on with only the tokens whose logits are wanted, which here are all."""
    if operation.kind != "GET_ROWS":
        return False
    rows = operation.source(0)
    return rows.shape == operation.result.shape and not graph.is_weight(rows)


def _writer(graph: Graph, last: int, products: dict[int, Product]) -> Writer | None:
    """Go back from a branch's last operation to a product, past biases and constant factors."""
    place: int | None = last
    multiplier = 1.0
    while place is not None and place not in products:
        operation = graph.operations[place]
        if operation.kind == "SCALE":
            multiplier *= memoryview(operation.parameters).cast("f")[0]
        elif operation.kind != "ADD" or not graph.is_weight(operation.source(1)):
            return None
        place = _origin(graph, operation.source(0), place)
    if place is None or products[place].matrices > 1 or products[place].choices or not multiplier:
        return None
    return Writer(products[place], multiplier)

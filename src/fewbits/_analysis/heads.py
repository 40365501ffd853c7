"""A head that one side of a diff stores, and the other takes from its embedding."""

from collections.abc import Iterator

from fewbits._analysis.differences import is_model
from fewbits._analysis.differences.config import SETTINGS, ties_head
from fewbits._analysis.differences.difference import Difference, contrast
from fewbits._architectures import Role, is_position_table
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.tensor import have_equal_values
from fewbits._report.gaps import DIFFERS

_TIE = "tie_word_embeddings"
_GGUF_HEAD = "output.weight"
_USUAL_HEAD = "lm_head.weight"


def with_head_like(reference: Checkpoint, actual: Checkpoint) -> Checkpoint:
    """If only the actual stores a head, the tied reference gets its embedding under that name, to compare it with."""
    head = head_of(actual)
    if head is None or not is_model(reference) or head_of(reference) or reference.config.get(_TIE) is False:
        return reference
    embedding = embedding_for(head, reference)
    if embedding is None:
        return reference
    name = _USUAL_HEAD if head.name == _GGUF_HEAD and reference.gguf is None else head.name
    return reference.view(_with_copy, embedding.name, name)


def head_of(checkpoint: Checkpoint) -> Tensor | None:
    """The matrix that gives each token's logit."""
    for head in _matrices(checkpoint, Role.HEAD):
        if embedding_for(head, checkpoint):
            return head
    return None


def embedding_for(head: Tensor, checkpoint: Checkpoint) -> Tensor | None:
    """The embedding that this head could be tied to. A table of positions may have the same shape."""
    tables = [tensor for tensor in _matrices(checkpoint, Role.EMBEDDING) if tensor.shape == head.shape]
    return min(tables, key=lambda tensor: is_position_table(tensor.name), default=None)


def tie_differences(reference: Checkpoint, actual: Checkpoint) -> Iterator[Difference]:
    """Between two config.json files. What counts is the head that a runtime ends up with."""
    if not (reference.config and actual.config) or reference.config.get(_TIE) == actual.config.get(_TIE):
        return
    ties = ties_head(reference.config), ties_head(actual.config)
    if ties[0] == ties[1]:
        return
    if ties[1]:
        # transformers would use the actual's stored head all the same, but vLLM skips it.
        head = head_of(reference)
        embedding = head and embedding_for(head, reference)
        is_wrong = head is not None and embedding is not None and not have_equal_values(head, embedding)
    else:
        is_wrong = not any(actual.architecture.role(name) is Role.HEAD for name in actual)
    if is_wrong:
        yield Difference(_TIE, DIFFERS, contrast(*ties), (SETTINGS,))


def _matrices(checkpoint: Checkpoint, role: Role) -> Iterator[Tensor]:
    for tensor in checkpoint.tensors:
        if len(tensor.shape) == 2 and checkpoint.architecture.role(tensor.name) is role:
            yield tensor


def _with_copy(checkpoint: Checkpoint, name: str, copy: str) -> list[Tensor]:
    return [*checkpoint.tensors, checkpoint[name]._replace(name=copy)]

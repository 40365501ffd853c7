"""A model's tensors by name, with its configuration and the folder that holds its side files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fewbits._architectures import GGUF_FILE, Architecture, architecture_of
from fewbits._checkpoints.tensor import Tensor


@dataclass
class Checkpoint(Mapping[str, Tensor]):
    """A lazy map: no values are read until a `Tensor` is asked for them."""

    label: str
    tensors: list[Tensor]
    #: The model's config.json, if it has one.
    config: dict[str, Any] = field(default_factory=dict)
    #: What the user should know about how the source was read.
    notes: list[str] = field(default_factory=list)
    #: For a hub model, the commit that was read.
    revision: str | None = None
    #: The folder whose model this is, with its configuration and tokenizer.
    folder: Path | None = None
    #: The files that were opened for its tensors, the shard index first. Of a GGUF or ONNX model, only the named one.
    files: list[Path] = field(default_factory=list)
    #: The user's texts and imatrix. An export never copies these, whatever their names, even if they lie in `folder`.
    private_paths: tuple[Path, ...] = ()
    is_quantized: bool = False
    #: The weights that were stored as codes and scales.
    decoded: list[str] = field(default_factory=list)
    #: For each of those, the tensors that it was stored as, by their names in its module.
    stored_parts: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    #: The tensors into which a step of the runtime was folded. Where that step only multiplies the layer's inputs
    #: before they are rounded, the value holds those factors.
    folded: dict[str, Tensor | None] = field(default_factory=dict)
    #: What its runtime may do and fewbits cannot follow, by its name in the file: a `quant_method`, or a rotation.
    unknown_methods: tuple[str, ...] = ()
    #: Whether it was read from a folder for MLX, and given transformers' names.
    is_mlx: bool = False
    #: A GGUF file's metadata, without its long arrays.
    gguf: dict[str, Any] | None = None
    #: The type in which a GGUF stores each tensor, such as Q4_K.
    gguf_types: dict[str, str] = field(default_factory=dict)
    #: A function and its arguments, with which another process gets the same tensors.
    reopen: tuple[Any, ...] | None = None

    def __getitem__(self, name: str) -> Tensor:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the way to open the checkpoint again, as when it is the argument of a view."""
        opener, *arguments = self.reopening()
        return opener, tuple(arguments)

    def reopening(self) -> tuple[Any, ...]:
        if self.reopen is None:
            raise ValueError("an executor's tasks carry paths, not arrays: save the tensors, or leave the executor out")
        return self.reopen

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: tensor.shape for tensor in self.tensors}

    @cached_property
    def architecture(self) -> Architecture:
        """Its family's record, or a generic one from its names. This needs no torch."""
        if self.gguf is not None:
            return GGUF_FILE
        return architecture_of(self.config.get("model_type"), self.shapes)

    def view(self, make_tensors: Callable[..., list[Tensor]], *arguments: Any) -> "Checkpoint":
        """Return this checkpoint with the tensors of `make_tensors(self, *arguments)`.

        The function and its arguments go with every task that an executor gets, so they must be small and picklable.
        """
        reopen = None
        if self.reopen is not None:
            reopen = (_reopen_view, self.reopen, make_tensors, arguments)
        return replace(self, tensors=make_tensors(self, *arguments), reopen=reopen)

    def with_tensors(self, others: Mapping[str, Tensor]) -> "Checkpoint":
        """Return this checkpoint with other tensors under some of its names. Another process cannot reopen that."""
        tensors = []
        for tensor in self.tensors:
            if tensor.name in others:
                tensor = others[tensor.name]._replace(name=tensor.name)
            tensors.append(tensor)
        return replace(self, tensors=tensors, reopen=None)

    @cached_property
    def _by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}


def _reopen_view(base: tuple[Any, ...], make_tensors: Callable[..., list[Tensor]], arguments: Any) -> Checkpoint:
    opener, *source = base
    checkpoint: Checkpoint = opener(*source)
    return checkpoint.view(make_tensors, *arguments)

"""What the targets that write a folder have in common: its shards' size, its card and its side files."""

from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.safetensors_file import DTYPE_CODES
from fewbits._checkpoints.model_card import read_card
from fewbits._checkpoints.model_files import has_tokenizer, side_files
from fewbits._file_names import MODEL_CARD
from fewbits._targets.copying import copied_size
from fewbits._targets.model import TargetModel
from fewbits._targets.model_card import ForRuntime, card_for
from fewbits._targets.provenance import Figures
from fewbits._targets.target import Output, Target

_DEFAULT_SHARD_SIZE = 5_000_000_000


class FolderModel(TargetModel):
    def __init__(self, source: Checkpoint, target: Target, output: Output, on_card: ForRuntime) -> None:
        super().__init__(source, target)
        for tensor in source.tensors:
            if tensor.dtype not in DTYPE_CODES or tensor.dtype.startswith("packed"):
                raise ValueError(f"{tensor.name} has the dtype {tensor.dtype}, which cannot be exported")
        self.output = output
        self.architecture = target.architecture
        self.shard_size = output.shard_size or _DEFAULT_SHARD_SIZE
        self.has_tokenizer = has_tokenizer(source)
        self.card = read_card(source)
        self._on_card = on_card
        #: The sizes of the files that no scheme changes.
        self.side_file_sizes = {MODEL_CARD: len(self.card_with("", {}))}
        for name in side_files(source):
            self.side_file_sizes[name] = copied_size(Path(source.folder or "", name))

    def card_with(self, recipe: str, figures: Figures) -> bytes:
        return card_for(self.source, self.card, self._on_card, recipe, figures)

"""SentencePiece's tokenizer.model."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from tokenizers import AddedToken

#: How SentencePiece spells a space.
SPACE = "\u2581"


class Piece(NamedTuple):
    text: str
    score: float
    #: GGUF took its numbers from SentencePiece.
    kind: gguf.TokenType


def split_at(tokens: Iterable[str], text: str) -> list[str]:
    """Split a text at special tokens. They stand at the odd places of the result."""
    present = sorted((token for token in tokens if token in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


class SentencePiece:
    def __init__(self, proto: Any) -> None:
        self._proto = proto
        self.pieces = [Piece(each.piece, each.score, gguf.TokenType(each.type)) for each in proto.pieces]
        numbers = {kind: getattr(proto.trainer_spec, f"{kind}_id") for kind in ("bos", "eos", "unk")}
        self.names = {kind: self.pieces[n].text for kind, n in numbers.items() if 0 <= n < len(self.pieces)}
        normalizer = proto.normalizer_spec
        self.steps = (
            f"normalizer in tokenizer.model ({normalizer.name}, add_dummy_prefix={normalizer.add_dummy_prefix}, "
            f"remove_extra_whitespaces={normalizer.remove_extra_whitespaces})"
        )

    def check_is_plain_bpe(self) -> None:
        trainer = self._proto.trainer_spec
        if trainer.model_type != trainer.BPE or not trainer.byte_fallback:
            raise ValueError(
                "fewbits writes BPE tokenizers with byte fallback to GGUF, and tokenizer.model has "
                f"model_type={trainer.ModelType.Name(trainer.model_type)}, byte_fallback={trainer.byte_fallback}. "
                "Use --target compressed-tensors."
            )

    def encoder(
        self, ids: Mapping[str, int], added: Mapping[str, AddedToken], settings: Mapping[str, Any]
    ) -> Callable[[str], list[int]]:
        """Cut out the added tokens, and give what lies between them to SentencePiece."""
        prefixes_first = self._proto.normalizer_spec.add_dummy_prefix and settings.get("add_prefix_space") is not False
        first = self._processor(prefixes_first)
        later = self._processor(prefixes_first and settings.get("legacy") is not False)

        def encode(text: str) -> list[int]:
            parts = split_at(added, text)
            for place in range(1, len(parts), 2):
                if added[parts[place]].lstrip:
                    parts[place - 1] = parts[place - 1].rstrip()
                if added[parts[place]].rstrip:
                    parts[place + 1] = parts[place + 1].lstrip()
            result: list[int] = first.encode(parts[0])
            for token, following in zip(parts[1::2], parts[2::2], strict=True):
                result += [ids[token], *later.encode(following)]
            return result

        return encode

    def _processor(self, prefixes_space: bool) -> Any:
        import sentencepiece

        proto = type(self._proto)()
        proto.CopyFrom(self._proto)
        proto.normalizer_spec.add_dummy_prefix = prefixes_space
        try:
            return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        except RuntimeError as error:
            raise ValueError(f"tokenizer.model is damaged: {error}") from None


def read_sentencepiece(path: Path) -> SentencePiece | None:
    """Return None if there is no such file, or if it is of another kind: tiktoken's files have the same name."""
    if not path.is_file():
        return None
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    try:
        proto = messages.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return None
    return SentencePiece(proto) if proto.pieces else None

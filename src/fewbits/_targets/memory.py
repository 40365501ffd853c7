"""The memory that llama.cpp needs beside a file, and the settings for which that is counted."""

from dataclasses import dataclass

from fewbits._words import counted, size_in_words

#: llama-server's default. Its slots share the context, but each has its own window and recurrent state.
SERVER_SLOTS = 4
#: How many tokens llama.cpp runs at once by default: its `--ubatch-size`.
BATCH = 512


@dataclass(frozen=True)
class ContextMemory:
    """The bytes that a context of `tokens` takes, apart from the weights."""

    tokens: int
    #: Keys and values, and recurrent states.
    cache: int
    #: The compute and output buffers.
    buffers: int

    @property
    def nbytes(self) -> int:
        return self.cache + self.buffers

    def describe(self, file_bytes: int) -> str:
        return (
            f"Memory for {counted(self.tokens, 'token')}: {size_in_words(file_bytes + self.nbytes)} (file "
            f"{size_in_words(file_bytes)}, cache {size_in_words(self.cache)}, buffers {size_in_words(self.buffers)})"
        )

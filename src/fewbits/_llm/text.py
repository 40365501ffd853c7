"""Moved to `fewbits._text.sources`."""

from fewbits._text.sources import HELD_BACK, Text, read_text

__all__ = ["HELD_BACK", "Text", "read_text"]

import re

__version__ = "0.1.0"

_OLDEST_LLAMA_BINDING = (0, 3, 36)


def is_recent_llama_binding(version: str) -> bool:
    """Other programs install llama-cpp-python too, so its version need not be one that our extra allows."""
    return tuple(map(int, re.findall(r"\d+", version)[:3])) >= _OLDEST_LLAMA_BINDING

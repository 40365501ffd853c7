"""Reading the JSON that users hand us, and writing files so that a reader never sees half of one."""

import json
import os
from pathlib import Path
from typing import Any


def parse_json_object(content: bytes, what: str) -> dict[str, Any]:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is not a JSON object")
    return parsed


def write_atomically(path: Path, content: bytes) -> None:
    """Write under a temporary name, then rename. A failure leaves any earlier file as it was."""
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".fewbits-{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()

"""Reading the environment variables that every call looks at."""

import ctypes
import os
from collections.abc import Callable

_getenv = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None).getenv
_getenv.restype = ctypes.c_char_p

#: C's own, which sees every change made through `os.environ`. That mapping raises and catches twice for an unset name,
#: which costs as much as a small call's kernel.
getenv: Callable[[bytes], bytes | None] = _getenv

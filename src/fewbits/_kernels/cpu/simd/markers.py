"""The `@inlined` and `@routine` decorators. They only tag a function, and the compiler reads the tag later."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def inlined(function: Function) -> Callable[..., Any]:
    """Make straight-line vector code callable from a kernel or a routine."""
    function.__dict__["role"] = "inlined"
    return function


def routine(function: Function) -> Function:
    """Mark a part of a kernel that has loops or branches of its own."""
    function.__dict__["role"] = "routine"
    return function

"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL, and keep the result on disk where that is allowed."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to
        return cast(Function, numba.njit(**options)(function))


def inlined(function: Function) -> Function:
    """A part of the kernels in its own file, which is compiled into each of them."""
    return cast(Function, numba.njit(inline="always")(function))

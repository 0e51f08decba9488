"""How kernels are compiled, and the parts that kernels in several files share.

Numba's cache notices no change to a part in another file, here or `pack_time` in `fixed/tables.py`.
After one, delete the `__pycache__` folders.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function, **options: bool) -> Function:
    """Compile on first use, without the GIL, and keep the result on disk where that is allowed."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to
        return cast(Function, numba.njit(**_OPTIONS, **options)(function))


def lean_kernel(function: Function) -> Function:
    """A kernel that makes no array. It counts no references, so it compiles and runs faster."""
    return kernel(function, _nrt=False)


def inner(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def part(function: Function) -> Function:
    """An `inner` function that makes no array, and is compiled into its callers."""
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**_OPTIONS, **options)(function))


@part
def scaled_below(draw: np.uint64, limit: int) -> int:
    """The upper half of 64 random bits, scaled to below `limit`."""
    return int(np.int64(((draw >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32)))


@part
def random_below(state: np.uint64, limit: int) -> tuple[np.uint64, int]:
    """Step Knuth's 64-bit linear generator, and draw a number below `limit`."""
    state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return state, scaled_below(state, limit)


def prefetch(array: np.ndarray, position: int) -> None:
    """Start to load a position of the flattened array into the cache. Any position is safe."""


@type_callable(prefetch)
def _type_prefetch(context: Any) -> Any:
    return lambda array, position: numba.none


@lower_builtin(prefetch, numba.types.Array, numba.types.Integer)
def _lower_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    address = builder.bitcast(builder.gep(array.data, [arguments[1]]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read, keep, data
    return context.get_dummy_value()

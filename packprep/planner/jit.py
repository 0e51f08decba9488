"""How kernels are compiled, and the parts that kernels in several files share.

A kernel is a loop that Numba compiles to machine code. Python calls a `kernel` or a `lean_kernel`,
and those call `inner` functions and `part`s. None of them checks its indices.
"""

import ast
import glob
import inspect
import logging
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba.core import cgutils, event
from numba.extending import lower_builtin, type_callable

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function, **options: bool) -> Function:
    """Compile on first use, without the GIL, and keep the result on disk where that is allowed."""
    # Numba names a cached kernel's file after this. Alone, it would notice neither a change to a
    # part or a constant in another file, nor that bounds checks were turned on.
    function.__qualname__ += "_" + _fingerprint(function.__module__)
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS, **options)(function))
    except RuntimeError:  # Numba found no folder that it may write to
        return cast(Function, numba.njit(**_OPTIONS, **options)(function))


@cache
def _fingerprint(module: str) -> str:
    """A hash of a module's source, and of all of packprep that it imports, directly or not."""
    digest = xxhash.xxh3_64(bytes([bool(numba.config.BOUNDSCHECK)]))
    modules = [module]
    for name in modules:  # the list grows as imports are found
        source, imported = _read_module(name)
        digest.update(source)
        modules += [other for other in imported if other not in modules]
    return digest.hexdigest()


@cache
def _read_module(module: str) -> tuple[bytes, list[str]]:
    """A module's source, and the modules of packprep that it imports at its top."""
    source = inspect.getsource(sys.modules[module])
    names = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names += [f"{statement.module}.{alias.name}" for alias in statement.names]
    # A name is a module, or else a thing in one.
    modules = {name if name in sys.modules else name.rpartition(".")[0] for name in names}
    return source.encode(), sorted(name for name in modules if name.startswith("packprep."))


def awaits_compiling(kernel: Any) -> bool:
    """Whether it is neither loaded nor stored, and another process could store it."""
    folder = kernel.stats.cache_path if hasattr(kernel, "stats") else None
    if folder is None or kernel.signatures:
        return False
    return not glob.glob(f"*{kernel.py_func.__qualname__}*.nbi", root_dir=folder)


class _Announcer(event.Listener):
    """Says once why a plan is waiting."""

    has_spoken = False

    def on_start(self, started: Any) -> None:
        is_ours = started.data["dispatcher"].py_func.__module__.startswith("packprep.")
        if is_ours and not self.has_spoken:
            self.has_spoken = True
            logging.getLogger("packprep").info("Compiling a part of the planner, this time only")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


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

"""Launch a Numba kernel on torch's own OpenMP threads.

A decode step makes hundreds of calls of a few microseconds each. Numba's own thread pool would
compete with torch's, whose threads spin between calls, and its dispatcher would need NumPy arrays.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any

import llvmlite.binding
import numba
import torch
from numba import types
from torch import Tensor

BF16, FLOAT32, INT32 = torch.bfloat16, torch.float32, torch.int32
_ELEMENTS = {BF16: types.uint16, FLOAT32: types.float32, INT32: types.int32}
# Sums may be reordered, but infinities and NaNs must come through.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

_openmp = ctypes.CDLL(torch._C.__file__)  # a symbol is looked up in its dependencies too
_run_on_all_threads = _openmp.GOMP_parallel
_run_on_all_threads.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
_run_on_all_threads.restype = None


def _external(name: str) -> Any:
    address = ctypes.cast(getattr(_openmp, name), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(name, address)
    return types.ExternalFunction(name, types.int32())


_thread, _threads = _external("omp_get_thread_num"), _external("omp_get_num_threads")


@numba.njit(inline="always")
def own_share(count):
    """This thread's part of `range(count)`."""
    return range(count * _thread() // _threads(), count * (_thread() + 1) // _threads())


class Kernel:
    """Every thread runs `body`, whose one parameter points to the tuple of the arguments."""

    def __init__(self, body: Callable[[Any], None], kinds: tuple[Any, ...]) -> None:
        self._body, self._kinds = body, kinds
        self._layout = struct.Struct("".join("d" if kind is float else "q" for kind in kinds))

    def __call__(self, *arguments: Tensor | float | None, parallel: bool = True) -> None:
        values = []
        for value, kind in zip(arguments, self._kinds, strict=True):
            if isinstance(value, Tensor):
                assert value.dtype is kind and value.is_contiguous()
                value = value.data_ptr()
            values.append(value or 0)
        threads = torch.get_num_threads() if parallel else 1
        _run_on_all_threads(self._compiled.address, self._layout.pack(*values), threads, 0)

    @cached_property
    def _compiled(self) -> Any:
        scalars = {int: types.int64, float: types.float64}
        fields = [scalars.get(kind) or types.CPointer(_ELEMENTS[kind]) for kind in self._kinds]
        signature = types.void(types.CPointer(types.Tuple(fields)))
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(self._body)
        except RuntimeError:  # Numba found no folder that it may write to
            return numba.cfunc(signature, **_OPTIONS)(self._body)


def kernel(*kinds: Any) -> Callable[[Callable[[Any], None]], Kernel]:
    """Each kind is `int`, `float`, or a dtype: for a contiguous tensor, its address, or None."""
    return lambda body: Kernel(body, kinds)

"""Compile Triton's kernels side by side, by running the code that would launch them.

Most of a compilation is MLIR, LLVM, ptxas and the C compiler, which run without the GIL. Triton's
`AsyncCompileMode` still waits for a kernel at its launch, and builds no launcher, so this goes
through private parts of `JITFunction`. They are the same in all of `RELEASES`.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
_MOST_THREADS = 16  # the rest of a compilation is Python, which no more threads would speed up
# Stands in for a kernel until it is compiled. It fits every card.
_PENDING = SimpleNamespace(metadata=SimpleNamespace(shared=0, tmem_size=0))
_UNINITIALIZED = {torch.empty, torch.empty_like, torch.Tensor.new_empty}


class CompilePool:
    def __init__(self) -> None:
        self.threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self.jobs: list[Future[None]] = []  # one for each kernel that this process lacked
        self.compiled: list[str] = []  # the names of those that the cache on disk lacked too
        self.guessed = False  # whether a caller chose its tiles by a kernel that was still pending

    @contextmanager
    def instead_of_launches(self) -> Iterator[None]:
        """Meanwhile no Triton kernel runs, and new ones go to the pool. Torch's operations do run.

        They may index with what a Triton kernel should have written, so new tensors hold zeros.
        """
        function, knobs = triton.JITFunction, triton.knobs.compilation
        run, compile_now, listener = function.run, function._do_compile, knobs.listener
        pool = ThreadPoolExecutor(self.threads, "aserve-compile")
        claims: list[tuple[dict[str, Any], str]] = []

        def skip(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
            found = run(kernel, *arguments, warmup=True, **options)
            self.guessed |= warmup and found is _PENDING
            return found

        def submit(kernel: Any, key: str, signature: Any, device: int, *more: Any) -> Any:
            known = kernel.device_caches[device][0]
            known[key] = _PENDING
            claims.append((known, key))
            self.jobs.append(pool.submit(build, kernel, key, signature, device, *more))
            return _PENDING

        def build(*arguments: Any) -> None:
            kernel = compile_now(*arguments)
            if self.compiled:  # Triton 3.6 builds a launcher in C, which a warm cache has too
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

        def note(*, src: Any, cache_hit: bool, **_: Any) -> None:
            if not cache_hit:
                self.compiled.append(src.name)

        function.run, function._do_compile, knobs.listener = skip, submit, note
        try:
            with _ZeroedTensors():
                yield
        finally:
            pool.shutdown(cancel_futures=True)
            function.run, function._do_compile, knobs.listener = run, compile_now, listener
            for known, key in claims:
                if known[key] is _PENDING:  # it failed. Its launch compiles it, and raises
                    del known[key]


class _ZeroedTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func in _UNINITIALIZED else result

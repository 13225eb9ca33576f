"""Have cuBLAS choose its kernels on several threads, while the rank reads its weights.

It takes some milliseconds for each new size of GEMM, and keeps its choices for the whole process.
Otherwise the capture of each graph would wait for them.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.nn.functional as F

from aserve.core.capacity import Capacity
from aserve.layers.linear import Linear
from aserve.layers.module import Module
from aserve.runner.shapes import Shapes

_THREADS = 4  # each leaves a cuBLAS workspace of 32 MB


class GemmPlanner:
    """Call `finish` before memory is measured, and `abandon` in any case."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._threads = ThreadPoolExecutor(_THREADS, "aserve-plan", self._take_stream)
        self._jobs: list[Future[None]] = []

    def begin(self, model: Module, capacity: Capacity, dtype: torch.dtype) -> None:
        """For a model on a GPU whose weights will not be quantized. It needs only their shapes."""
        from aserve.kernels.gemm.triton import CUBLAS_FROM  # it imports Triton

        shapes = Shapes(capacity, padded=True, verifies=False).all()
        # The largest comes first, so that each output fits in the memory of the one before.
        sizes = sorted({each.tokens for each in shapes if each.tokens >= CUBLAS_FROM}, reverse=True)

        def run(outputs: int, inputs: int, biased: bool) -> None:
            weight = torch.empty(outputs, inputs, dtype=dtype, device=self._device)
            x = weight.new_empty(capacity.step_tokens, inputs)
            bias = weight.new_empty(outputs) if biased else None
            for size in sizes:
                F.linear(x[:size], weight, bias)

        forms = {_form(each) for each in model.find(Linear) if not each.float32_output}
        self._jobs = [self._threads.submit(run, *form) for form in forms]

    def finish(self) -> None:
        self._threads.shutdown()
        for job in self._jobs:
            job.result()

    def abandon(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _take_stream(self) -> None:
        """Torch caches memory by stream, so no weight comes to lie in what a thread has freed."""
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(torch.cuda.Stream())


def _form(linear: Linear) -> tuple[int, int, bool]:
    """Its outputs, its inputs, and whether it has a bias."""
    held = [weight.shard.held for weight in linear.matrices]
    return sum(shape[0] for shape in held), held[0][1], len([*linear.weights()]) > len(held)

"""Have cuBLAS choose its kernels on several threads, before graphs are captured on one.

It takes some milliseconds for each new size of GEMM, and keeps its choices for the whole process.
"""

from concurrent.futures import ThreadPoolExecutor

import torch

from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.hardware import runs_gluon
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.linear import Linear
from aserve.layers.module import Module
from aserve.runner.shapes import Shapes

_THREADS = 4  # each leaves a cuBLAS workspace of 32 MB


def plan_gemms(model: Module, checkpoint: Checkpoint, shapes: Shapes) -> None:
    """For a model on a GPU, whose weights are not quantized."""
    from aserve.kernels.gemm.ring_tiling import MOST_PLAIN_TOKENS  # these import Triton
    from aserve.kernels.gemm.triton import CUBLAS_FROM

    least = MOST_PLAIN_TOKENS + 1 if runs_gluon(checkpoint.device) else CUBLAS_FROM
    sizes = sorted({each.tokens for each in shapes.all() if each.tokens >= least})
    linears = (each for each in model.find(Linear) if not each.float32_output)
    distinct = {tuple(w.shard.held for w in each.matrices): each for each in linears}

    def run(linear: Linear) -> None:
        torch.cuda.set_device(checkpoint.device)
        inputs = linear.matrices[0].shard.held[1]
        x = torch.zeros(shapes.tokens.largest, inputs, dtype=checkpoint.dtype, device="cuda")
        for size in reversed(sizes):  # so that each output fits in the memory of the one before
            Linear.__call__(linear, GemmInput(x[:size]))  # without a subclass's collective

    with ThreadPoolExecutor(_THREADS, "aserve-plan") as threads:
        [*threads.map(run, distinct.values())]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()

"""Compile every kernel for an H100, with no GPU, and print each one's shared memory in bytes."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from aserve.core.steps import Capacity
from aserve.kernels.all_reduce_triton import Workspace, all_reduce
from aserve.kernels.norm import Norm
from aserve.kernels.rope import HeadNorms
from aserve.kernels.suite import triton_kernels
from aserve.runner.tables import Tables
from tests.kernels.cases import DEVICE, ints, normal, scattered_batch

launch = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    print(compiled.name, compiled.metadata.shared)


def call_each_kernel(dtype, size, window):
    kernels = triton_kernels()
    batch, slots = scattered_batch([3], [(0, 2)], 128, 8)
    x, cache = normal(3, 48 * size, dtype=dtype), normal(slots, 2, 8, size, dtype=dtype)
    kernels.add_norm(x, x, Norm(x[0], 1e-5, "both"))
    inboxes = [normal(*Workspace.inbox_shape(3, 2, x.shape[1]), dtype=dtype)] * 3
    space = Workspace.create(0, inboxes, patience=1)
    all_reduce(x, x, Norm(x[0], 1e-5, "fp8"), space, two_shot=False)
    all_reduce(x, None, None, space, two_shot=True)
    kernels.silu_mul(x)
    queries = kernels.rope_write(x, cache, normal(8, size), HeadNorms(x[0], x[1], 1e-5), batch)
    kernels.attend(queries, cache, 0.1, window, batch)
    capacity = Capacity(rows=3, step_tokens=3, max_model_len=16, pages=1, page_size=16)
    state = Tables(capacity, x.shape[1] - 5, torch.device(DEVICE)).sampling
    kernels.sample(x, batch.rows, batch.positions, state, ints([[0] * 3] * 2))


if __name__ == "__main__":
    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    call_each_kernel(torch.bfloat16, 128, None)
    call_each_kernel(torch.bfloat16, 256, 4096)

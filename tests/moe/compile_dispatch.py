"""Compile the kernels around the experts for an H100, with no GPU, at DeepSeek V4 Pro's sizes."""

import torch

from aserve.kernels.deep_gemm.layout import quantize_blocks
from aserve.kernels.dispatch import triton as kernels
from aserve.kernels.experts.reference import Choices, Routing
from tests.kernels.compile_for_hopper import target_hopper

if __name__ == "__main__":
    target_hopper()
    x = torch.zeros(2, 7168, dtype=torch.bfloat16)
    space = kernels.Workspace.create(
        lambda shape, dtype, _: [torch.zeros(shape, dtype=dtype)] * 8,
        rank=3, ranks=8, largest=x, routing=Routing(count=384, per_token=6), patience=1,
    )  # fmt: skip
    choices = Choices(torch.zeros(2, 6, dtype=torch.int32), torch.zeros(2, 6))
    rows, _ = kernels.send_tokens(x, choices, space)
    kernels.barrier(space)
    kernels.return_sums(rows, space)
    kernels.add_sums(choices.experts, space)
    quantize_blocks(x, x[:, :3584].to(torch.float8_e4m3fn), torch.zeros(2, 28), limit=10.0)

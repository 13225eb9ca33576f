"""A start-up check of Mega MoE against Triton's kernels, on random experts of a model's size."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.comm.expert_group import ExpertGroup, ExpertParallelGroup
from aserve.core.quantization import MX_BLOCK
from aserve.kernels.deep_gemm.mega import Mega
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm import mxfp4_layout
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.suite import Kernels
from aserve.moe.block import MoEBlock
from aserve.moe.dispatch import FixedAllToAll

_TOKENS = 32
_TOLERANCE = 0.15  # of a token's relative error. Mega's FP8 activations account for about 0.05
_FP4_SIZE = 3.0  # the root mean square of random codes


def open_checked(
    open_mega: Callable[[], Mega],
    triton: Kernels,
    block: MoEBlock,
    group: ExpertGroup,
    dtype: torch.dtype,
) -> Mega | str:
    """Or why it cannot be trusted. Every rank must call this, and all get the same verdict."""
    generator = torch.Generator(group.device).manual_seed(block.share.ep_rank)
    activation, routing = block.activation, block.routing
    count = len(block.share.own) + block.fused_shared
    random_stack = partial(_random_stack, generator, dtype, count)
    # Gates and ups are about as large as the clamp, so that a kernel without it would fail.
    gate_up = random_stack(2 * block.inner, block.hidden, activation.limit or 1.0)
    down = random_stack(block.hidden, block.inner, 1.0)
    x = torch.randn(_TOKENS, block.hidden, generator=generator, device=group.device).to(dtype)
    scores = torch.rand(_TOKENS, routing.count, generator=generator, device=group.device)
    shares, chosen = scores.topk(routing.per_token)
    always = torch.arange(block.fused_shared, device=group.device) + routing.count
    chosen = torch.cat([chosen, always.expand(_TOKENS, -1)], dim=1)
    choices = Choices(chosen.int(), F.pad(shares, (0, len(always)), value=1.0))

    def by_triton(rows: GemmInput, choices: Choices) -> Tensor:
        return triton.mix_experts(rows, choices, gate_up, down, activation)

    if isinstance(group, ExpertParallelGroup) and len(block.share.spread) > 1:
        wanted = FixedAllToAll(group, block.share).exchange(x, choices, by_triton).float()
    else:
        wanted = by_triton(GemmInput(x), choices).float()
    failure = None
    try:
        mega = open_mega()
        found = mega.mix_experts(GemmInput(x), choices, *mega.arrange(gate_up, down), activation)
        error = float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
        if not error < _TOLERANCE:
            failure = f"it failed its start-up check against Triton, with an error of {error:.2g}"
    except Exception as raised:  # the library's assertions and its compiler's errors
        reason = f"{type(raised).__name__}: {raised}".partition("\n")[0]
        failure = f"it failed its start-up check ({reason})"
    return group.first_objection(failure, "checking Mega MoE") or mega


def _random_stack(
    generator: torch.Generator,
    dtype: torch.dtype,
    experts: int,
    outputs: int,
    inputs: int,
    gain: float,
) -> Matrix:
    """MXFP4 weights whose outputs are about `gain` times as large as their inputs."""
    draw = partial(torch.randint, generator=generator, device=generator.device, dtype=torch.uint8)
    blocks = experts, outputs, inputs // MX_BLOCK
    exponent = 127 + round(math.log2(gain / (_FP4_SIZE * math.sqrt(inputs))))
    codes, exponents = draw(256, (*blocks, MX_BLOCK // 2)), draw(exponent - 1, exponent + 2, blocks)
    return Matrix("mxfp4", *mxfp4_layout.arrange(codes, exponents), dtype)

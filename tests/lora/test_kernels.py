"""The LoRA kernels and their reference, against a product for each token."""

import numpy as np
import pytest
import torch

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU, activate
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.lora import reference, triton
from aserve.kernels.lora.reference import LoraStacks, LoraWork
from aserve.kernels.lora.work_lists import list_tiles, most_tiles, tile_height
from aserve.kernels.norm.reference import quantize_rows
from tests.kernels.cases import DEVICE, ints, normal

SLOTS = 3


def operands(tokens, height, inputs, ends, rank, dtype):
    slots = np.random.default_rng(tokens).integers(-1, SLOTS, tokens)
    work = LoraWork(*(ints(each.tolist()) for each in list_tiles(slots, height, SLOTS)), height)
    a = normal(SLOTS, len(ends), rank, inputs) * inputs**-0.5
    b = normal(SLOTS, ends[-1], rank) * rank**-0.5
    x, out = normal(tokens, inputs).to(dtype), normal(tokens, ends[-1]).to(dtype)
    return x, out, LoraStacks(a.to(dtype), b.to(dtype), ends), work, slots


def check(tokens, height, inputs, ends, rank, activation, fp8, dtype):
    x, out, stacks, work, slots = operands(tokens, height, inputs, ends, rank, dtype)
    given = GemmInput(None, *quantize_rows(x)) if fp8 else GemmInput(x)
    x, wanted = given.fp8.double() * given.scales if fp8 else x.double(), out.double()
    for slot in range(SLOTS):
        own = torch.from_numpy(slots == slot).to(DEVICE)
        for part, (start, end) in enumerate(zip((0, *ends), ends, strict=False)):
            delta = stacks.b[slot, start:end].double() @ stacks.a[slot, part].double()
            wanted[own, start:end] += x[own] @ delta.T
    wanted = activate(wanted, activation) if activation else wanted
    bound = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    for kernels in reference, triton:
        shrunk = kernels.lora_shrink(given, stacks, work)
        got = kernels.lora_expand(out.clone(), shrunk, stacks, work, activation)
        torch.testing.assert_close(got.double(), wanted, atol=bound, rtol=bound)


@pytest.mark.parametrize(
    ("tokens", "height", "inputs", "ends", "rank", "activation", "fp8"),
    [
        (1, 16, 40, (24,), 16, None, False),
        (70, 16, 200, (250, 260, 300), 16, None, False),
        (20, 16, 64, (300, 600, 1200), 32, None, False),
        (9, 16, 64, (136, 272), 48, SWIGLU, False),
        (70, 64, 200, (72,), 64, SWIGLU, True),
        (5, 64, 64, (8, 16, 40), 16, SQUARED_RELU, False),
    ],
)
def test_each_token_gets_its_own_adapter(tokens, height, inputs, ends, rank, activation, fp8):
    check(tokens, height, inputs, ends, rank, activation, fp8, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 1100])
@pytest.mark.parametrize(
    ("inputs", "ends", "rank", "activation", "fp8"),
    [
        (4096, (4096, 5120, 6144), 16, None, False),
        (4096, (14336, 28672), 16, SWIGLU, False),
        (14336, (4096,), 64, None, True),
    ],
)
def test_in_bfloat16_at_the_sizes_of_an_8b_model(tokens, inputs, ends, rank, activation, fp8):
    check(tokens, tile_height(tokens), inputs, ends, rank, activation, fp8, torch.bfloat16)


def test_every_token_is_in_one_tile_and_the_tiles_fill_their_grid():
    random = np.random.default_rng(0)
    for _ in range(300):
        slots, tokens = random.integers(1, 10), random.integers(1, 100)
        token_slots = random.integers(-1, slots, tokens)
        order, tiles = list_tiles(token_slots, 16, slots)
        assert len(tiles) == most_tiles(tokens, 16, slots) and tiles[:, 2].max() <= 16
        listed = [(t, slot) for slot, start, count in tiles for t in order[start : start + count]]
        assert sorted(listed) == list(enumerate(token_slots))

"""What only Hopper runs. The interpreter has no Gluon, so these need the card itself."""

import pytest
import torch
import torch.nn.functional as F

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.hardware import multiprocessors, runs_gluon
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import CLAMPED, DEVICE, assert_near, matrix_in, normal, scattered_batch

REFERENCE, TRITON = torch_kernels(), triton_kernels()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not runs_gluon(torch.device(DEVICE)), reason="needs Gluon on Hopper"),
]


def assert_repeats(call):
    """A race between the partitions would change some bits now and then."""
    first = call()
    assert torch.stack([(call() == first).all() for _ in range(200)]).all()


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "page_size", "window", "sinks"),
    [
        (torch.bfloat16, 32, 8, 128, 128, None, False),
        (torch.bfloat16, 64, 8, 64, 128, 128, True),
        (torch.float16, 21, 3, 128, 256, 300, True),
    ],
)
def test_prefill_attention(monkeypatch, dtype, heads, kv_heads, size, page_size, window, sinks):
    monkeypatch.delattr("aserve.kernels.attention.triton._prefill")
    prefills = [(0, 131), (1500, 700), (127, 2), (5, 3), (0, 128), (256, 65), (384, 256), (1, 128)]
    batch, slots = scattered_batch([], prefills, page_size, kv_heads, 1, window)
    cache = torch.full((slots, 2, kv_heads, size), torch.nan, dtype=dtype, device=DEVICE)
    for piece in batch.pieces:
        cache[piece.slots] = normal(len(piece.slots), 2, kv_heads, size, dtype=dtype)
    queries = normal(len(batch.slots), heads, size, dtype=dtype)
    softmax = Softmax(4 + normal(heads)) if sinks else None
    arguments = (cache, 2 * size**-0.5, window, batch, softmax)
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))
    assert_repeats(lambda: TRITON.attend(queries, *arguments))


@pytest.mark.parametrize(
    ("form", "dtype", "activation", "tokens", "count", "hidden", "inner"),
    [
        ("plain", torch.bfloat16, SWIGLU, 4001, 70, 576, 704),
        ("plain", torch.float16, SQUARED_RELU, 4001, 9, 64, 320),
        ("plain", torch.bfloat16, CLAMPED, 600, 70, 592, 328),
        ("mxfp4", torch.bfloat16, CLAMPED, 4001, 70, 576, 352),
    ],
)
def test_experts(monkeypatch, form, dtype, activation, tokens, count, hidden, inner):
    """Experts have uneven loads, some choices are none, and the last expert has no token."""
    monkeypatch.delattr("aserve.kernels.experts.triton.launch")
    monkeypatch.delattr("aserve.kernels.experts.triton.multiply_mxfp4")
    logits = normal(tokens, count) + normal(count)
    experts, shares = REFERENCE.route(logits, None, Routing(count=count, per_token=3), 0)
    experts[::3, 1] = -1
    shapes = ((1 + activation.gated) * inner, hidden), (hidden, inner)
    stacks = [matrix_in(form, count + 1, *shape, dtype=dtype) for shape in shapes]
    if activation is CLAMPED:
        stacks = [s._replace(bias=normal(*s.values.shape[:2], dtype=dtype)) for s in stacks]
    x = GemmInput(normal(len(logits), hidden, dtype=dtype))
    arguments = (x, Choices(experts, shares), *stacks, activation)
    assert_near(TRITON.mix_experts(*arguments), REFERENCE.mix_experts(*arguments))
    assert_repeats(lambda: TRITON.mix_experts(*arguments))


@pytest.mark.parametrize("tokens", [120, 256])
def test_a_small_step_that_fills_its_waves_fuses_the_activation(monkeypatch, tokens):
    monkeypatch.delattr("aserve.kernels.gemm.unquantized.activate")
    x = normal(tokens, 256, dtype=torch.bfloat16)
    weight = matrix_in("plain", 256 * multiprocessors(x.device), 256).values
    wanted = REFERENCE.activate(F.linear(x.float(), weight.float()), SWIGLU)
    assert_near(TRITON.activated_linear(x, weight, SWIGLU), wanted)

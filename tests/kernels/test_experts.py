import pytest
import torch
import torch.nn.functional as F

from aserve.kernels.activation.reference import SQUARED_RELU, SWIGLU
from aserve.kernels.experts.reference import Choices, Routing
from aserve.kernels.gemm.mxfp4_layout import arrange
from aserve.kernels.gemm.reference import GemmInput, Matrix, dequantize
from aserve.kernels.norm.reference import quantize_rows
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import ACTIVATIONS, HALF, assert_near, ints, matrix_in, normal

REFERENCE, TRITON = torch_kernels(), triton_kernels()
RULES = [
    dict(count=7, per_token=3),
    dict(count=24, per_token=5, groups=6, groups_per_token=2, normalize=False, scale=16.0),
    dict(count=24, per_token=4, groups=3, groups_per_token=2, scoring="sigmoid", scale=2.5),
    dict(count=24, per_token=6, scoring="sqrtsoftplus", scale=1.5),
]


@pytest.mark.parametrize("fields", RULES)
def test_route(fields):
    logits = normal(12, fields["count"])
    logits[-3:] = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None]  # as padding may be
    bias = 0.3 * normal(fields["count"]) - 1 if "scoring" in fields else None
    got, wanted = (
        kernels.route(logits, bias, Routing(**fields), 2) for kernels in (TRITON, REFERENCE)
    )
    assert torch.equal(got.experts[:-3], wanted.experts[:-3])
    assert torch.allclose(got.shares[:-3], wanted.shares[:-3], atol=1e-6)
    for chosen in got.experts[-3:].tolist():
        assert len({*chosen} & {*range(fields["count"] + 2)}) == fields["per_token"] + 2


def test_route_by_id_merges_an_expert_that_the_table_repeats():
    table, ids = ints([[4, 0, 2], [1, 1, 3], [2, 2, 2]]), ints([1, 0, 2, 1])
    logits, rule = 9 * normal(4, 5), Routing(count=5, per_token=3, scoring="sqrtsoftplus")
    scores = F.softplus(logits).sqrt()
    wanted = F.one_hot(table[ids].long(), 5).sum(1) * scores
    for kernels in TRITON, REFERENCE:
        experts, shares = kernels.route_by_id(logits, ids, table, rule, 1)
        assert experts.tolist() == [[1, -1, 3, 5], [4, 0, 2, 5], [2, -1, -1, 5], [1, -1, 3, 5]]
        got = torch.zeros_like(scores).scatter_add(1, experts[:, :3].long() % 5, shares[:, :3])
        assert torch.allclose(got, wanted / wanted.sum(1, keepdim=True), rtol=1e-4, atol=0)
        assert shares[:, 3].tolist() == [1] * 4


@pytest.mark.parametrize("tokens", [1, 5, 40, 300])
def test_a_router_keeps_its_sums_in_float32(tokens):
    x, weight = normal(tokens, 256, dtype=HALF), normal(24, 256, dtype=HALF)
    matrix = Matrix.plain(weight)._replace(dtype=torch.float32)
    for kernels in TRITON, REFERENCE:
        assert_near(kernels.multiply(GemmInput(x), matrix, None), x.double() @ weight.double().T)


def case(form, tokens, count=5, hidden=160, inner=144, activation=SWIGLU):
    """Some choices are none, and the last expert has no token."""
    experts, shares = REFERENCE.route(
        normal(tokens, count - 1), None, Routing(count=4, per_token=3), 0
    )
    experts[::3, 1] = -1
    height = (1 + activation.gated) * inner
    stacks = matrix_in(form, count, height, hidden), matrix_in(form, count, hidden, inner)
    return (
        GemmInput(normal(tokens, hidden, dtype=HALF)),
        Choices(experts, shares),
        *stacks,
        activation,
    )


@pytest.mark.parametrize("tokens", [1, 5, 30, 100, 700])
def test_mix_experts(tokens):
    arguments = case("plain", tokens)
    assert_near(TRITON.mix_experts(*arguments), REFERENCE.mix_experts(*arguments))


@pytest.mark.parametrize("tokens", [1, 30, pytest.param(700, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["fp8 weights", "nvfp4"])
def test_mix_narrow_experts(form, tokens):
    arguments = case(form, tokens)
    assert_near(TRITON.mix_experts(*arguments), REFERENCE.mix_experts(*arguments))


@pytest.mark.gpu  # the interpreter rounds to FP8 wrongly
@pytest.mark.parametrize("tokens", [1, 30, 700])
@pytest.mark.parametrize("form", ["fp8", "block fp8"])
@pytest.mark.parametrize("activation", [SWIGLU, SQUARED_RELU])
def test_mix_experts_with_fp8_activations(form, tokens, activation):
    x, choices, *stacks, _ = case(form, tokens, activation=activation)
    fp8, scales = quantize_rows(x.plain)
    x = GemmInput(fp8.float() * scales, fp8, scales)  # so that only the inner rounding differs
    exact = REFERENCE.mix_experts(
        x, choices, *(s._replace(fp8_inputs=False) for s in stacks), activation
    )
    error = (TRITON.mix_experts(x, choices, *stacks, activation) - exact).float().norm(dim=1)
    assert (error / exact.float().norm(dim=1)).max() < 0.06


def test_mix_experts_in_float32():
    x, choices, *stacks, activation = case("plain", 100)
    wide = [stack._replace(values=stack.values.float(), dtype=torch.float32) for stack in stacks]
    arguments = GemmInput(x.plain.float()), choices, *wide, activation
    assert_near(TRITON.mix_experts(*arguments), REFERENCE.mix_experts(*arguments))


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_mix_experts_with_other_activations(activation):
    arguments = case("plain", 5, activation=activation)
    assert_near(TRITON.mix_experts(*arguments), REFERENCE.mix_experts(*arguments))


@pytest.mark.parametrize(
    ("form", "tokens", "dtype"),
    [
        ("plain", 5, HALF),
        ("mxfp4", 1, HALF),
        ("mxfp4", 5, torch.float32),
        *(("mxfp4", tokens, HALF) for tokens in (30, 100, 200)),  # each has a tiling of its own
    ],
)
def test_mix_experts_with_biases(form, tokens, dtype):
    x, choices, *stacks, activation = case(form, tokens, 5, 288, 96, ACTIVATIONS[-1])
    stacks = [
        s._replace(bias=normal(*s.values.shape[:2], dtype=dtype), dtype=dtype) for s in stacks
    ]
    arguments = GemmInput(x.plain.to(dtype)), choices, *stacks, activation
    assert_near(TRITON.mix_experts(*arguments), REFERENCE.mix_experts(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 30, 100, 2000])
def test_mxfp4_experts_at_full_width(tokens):
    """Long pipelined loops, and the BF16 instructions that the interpreter lacks."""
    arguments = case("mxfp4", tokens, 5, 2880, 2880, ACTIVATIONS[-1])
    got = TRITON.mix_experts(*arguments)
    assert_near(got, REFERENCE.mix_experts(*arguments))
    assert all(torch.equal(TRITON.mix_experts(*arguments), got) for _ in range(20))


def test_mxfp4_keeps_every_exponent_of_a_checkpoint():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes = torch.arange(256, dtype=torch.uint8).repeat(3).view(1, 3, 16, 16)
    exponents = (torch.tensor([[[30], [120], [200]]]) + torch.arange(16)).to(torch.uint8)
    wanted = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32).mT
    assert torch.equal(dequantize(Matrix("mxfp4", *arrange(codes, exponents), HALF)), wanted.cpu())

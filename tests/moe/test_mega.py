"""The way from MXFP4 experts to Mega MoE, with a stand-in for DeepGEMM that computes in torch.

It reads the buffer and the weights in the layouts that the library's source gives. That tests this
side of each call, and says nothing of the library's kernels.
"""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch

from aserve.comm.expert_group import ExpertGroup
from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.quantization import Quantization
from aserve.kernels.activation.reference import Activation, activate
from aserve.kernels.deep_gemm import backend, mxfp4
from aserve.kernels.deep_gemm.layout import quantize_blocks
from aserve.kernels.experts.reference import Choices, Routing, mix_experts
from aserve.kernels.gemm.reference import FP8, GemmInput, Matrix, dequantize
from aserve.kernels.suite import torch_kernels
from aserve.layers.partition import Partition
from aserve.moe.backends import choose_backend
from aserve.moe.block import MoEBlock
from tests.kernels.cases import matrix_in, normal

CLAMPED = Activation("clamped swiglu", limit=10.0)
V4 = Quantization(name="V4", formats=("block fp8",), fp8_inputs=True, experts="mxfp4")
HOPPER, BLACKWELL = 9, 10
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def from_tiles(values, tiles):
    return values.float() * tiles.repeat_interleave(128, -1).repeat_interleave(128, -2)


def from_codes(pairs, scales):
    codes = torch.stack([pairs & 15, pairs >> 4 & 15], dim=-1).flatten(-2)
    return FP4.to(pairs.device)[codes.int()] * scales.repeat_interleave(32, -1)


def quantize_torch(x, rows, scales):
    scales.copy_(x.float().unflatten(1, (-1, 128)).abs().amax(-1) / 448)
    rows.copy_(x / scales.repeat_interleave(128, 1))


class StandIn:
    def __init__(self, clamps=True):
        self._C, self.clamps = self, clamps

    def get_token_alignment_for_mega_moe(self):
        return 48

    def get_ring_limit_for_mega_moe(self, tokens, experts, choices, ranks):
        return 48, 96

    def get_symm_buffer_size_for_sm90_mega_moe(self, ranks, experts, tokens, choices, hidden, *_):
        assert tokens % 48 == 0
        sizes = [tokens * width for width in (hidden, hidden // 32, 8 * choices, 4 * choices)]
        ends = [*accumulate(sizes, initial=64)]
        self.divide = lambda own: [own[a:b].view(tokens, -1) for a, b in pairwise(ends)]
        return ends[-1], self.divide

    get_symm_buffer_size_for_mega_moe = get_symm_buffer_size_for_sm90_mega_moe

    def transform_weights_for_mega_moe(self, first, second):
        return first, second

    transform_weights_for_mega_moe_sm90 = transform_weights_for_mega_moe

    def transform_sf_into_required_layout(self, scales, outputs, inputs, recipe, experts):
        assert scales.shape == (experts, outputs // recipe[0], inputs // recipe[1])
        assert torch.equal(scales.log2().round().exp2(), scales)
        return scales

    def mega_moe_pre_dispatch(self, x, chosen, weights, rows, scales, experts, shares, count, size):
        assert (count, chosen.dtype, scales.dtype) == (len(x), torch.int32, torch.int32)
        powers = (x.float().unflatten(1, (-1, size)).abs().amax(-1) / 448).log2().ceil()
        scales.view(torch.uint8).copy_(powers + 127)
        rows.copy_(x / powers.exp2().repeat_interleave(size, 1))
        experts.copy_(chosen)
        shares.copy_(weights)

    def fp8_mega_moe(self, out, first, second, buffer, activation_clamp):
        scales = self.divide(buffer.buffer)[1].view(torch.float32).repeat_interleave(128, 1)
        self.mix(out, buffer, scales, from_tiles(*first), from_tiles(*second), activation_clamp)

    def fp8_fp4_mega_moe(self, out, first, second, buffer, activation_clamp):
        assert buffer.num_ring_tokens == 96 and first[0].dtype == torch.int8
        powers = self.divide(buffer.buffer)[1].view(torch.uint8).float() - 127
        scales = powers.exp2().repeat_interleave(32, 1)
        self.mix(out, buffer, scales, from_codes(*first), from_codes(*second), activation_clamp)

    def mix(self, out, buffer, scales, gate_up, down, limit):
        rows, _, experts, shares = (view[: len(out)] for view in self.divide(buffer.buffer))
        x = GemmInput(rows.view(FP8).float() * scales[: len(out)])
        choices = Choices(experts.view(torch.int64), shares.view(torch.float32))
        activation = CLAMPED._replace(limit=limit if self.clamps else torch.inf)
        out.copy_(mix_experts(x, choices, Matrix.plain(gate_up), Matrix.plain(down), activation))


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr("aserve.kernels.deep_gemm.mega.quantize_blocks", quantize_torch)
    routing = Routing(count=3, per_token=2)
    block = MoEBlock("ffn", Partition(), routing, hidden=1024, inner=512, activation=CLAMPED)
    largest = SimpleNamespace(
        tokens=40, width=1024, dtype=torch.bfloat16, device=torch.device("cuda")
    )

    def run(generation, library, *, fits=True, **options):
        monkeypatch.setattr(backend, "import_deep_gemm", lambda: library)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
        load = SimpleNamespace(config=SimpleNamespace(quantization=V4), options=Options(**options))
        kernels, group = torch_kernels(), ExpertGroup(torch.device("cpu"))
        return choose_backend(load, block, kernels, group, largest, lambda: fits)

    return run


@pytest.mark.parametrize(
    ("generation", "said"),
    [(HOPPER, "mega, with MXFP4 experts widened to FP8"), (BLACKWELL, "mega")],
)
def test_mega_is_used_only_if_it_agrees_with_the_other_kernels(choose, generation, said):
    assert choose(generation, StandIn(), moe_backend="mega")[1] == said
    with pytest.raises(StartupError, match="failed its start-up check against Triton"):
        choose(generation, StandIn(clamps=False), moe_backend="mega")


def test_experts_stay_packed_where_mega_cannot_take_them(choose):
    kernels, said = choose(HOPPER, StandIn(), fits=False, ep=3)
    assert "triton for small steps and MXFP4 experts (not mega: in FP8" in said
    assert kernels.arrange_mega is None
    library = StandIn()
    library.fp8_fp4_mega_moe = None
    kernels, said = choose(BLACKWELL, library, ep=3)
    assert said.startswith("triton (not mega: it failed its start-up check (TypeError")
    assert kernels.arrange_mega is None and not kernels.needs_tile_scales


def test_neither_conversion_changes_a_weight():
    stack = matrix_in("mxfp4", 2, 256, 384, dtype=torch.bfloat16)
    wide = mxfp4.widen(stack)
    assert torch.equal(from_tiles(wide.values, wide.tiles), dequantize(stack))
    assert torch.equal(from_codes(*mxfp4.as_stored(stack)), dequantize(stack))


def test_the_grouped_gemms_inputs_are_clamped():
    x = 12 * normal(5, 256)
    rows, scales = x.new_empty(5, 128), x.new_empty(5, 1)
    quantize_blocks(x, rows, scales, limit=CLAMPED.limit)
    torch.testing.assert_close(rows * scales, activate(x, CLAMPED), atol=1e-4, rtol=1e-4)

"""MoE blocks, sharded and not, against transformers' own modules."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import NemotronHConfig, Qwen3_5MoeTextConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from aserve.comm.tensor_group import TensorGroup
from aserve.kernels.activation.reference import SQUARED_RELU
from aserve.kernels.experts.reference import Routing
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.suite import torch_kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.partition import Partition
from aserve.moe.block import MoEBlock

SIZES = dict(hidden_size=32, moe_intermediate_size=24, num_experts_per_tok=2)


def check(theirs, build, folder):
    """The state dict holds experts as stacked tensors, which `save_pretrained` would undo."""
    generator = torch.Generator().manual_seed(0)
    for tensor in theirs.state_dict().values():
        tensor.normal_(0, 0.2, generator=generator)
    save_file({f"b.{k}": v for k, v in theirs.state_dict().items()}, folder / "model.safetensors")
    x, kernels = torch.randn(9, 32, generator=generator), torch_kernels()
    checkpoint = Checkpoint(folder, torch.device("cpu"), torch.float32)
    for tp in 1, 2:
        blocks = [build(Partition(rank=rank, tp=tp)) for rank in range(tp)]
        for block in blocks:
            block.load(Loader(checkpoint, kernels, TensorGroup(kernels), None, False))
        got = sum(block(GemmInput(x)) for block in blocks)
        assert torch.allclose(got, theirs(x[None])[0], atol=1e-4)


@pytest.mark.parametrize(("shared", "latent"), [(48, None), (40, None), (48, 16)])
def test_ungated_experts(tmp_path, shared, latent):
    sizes = dict(moe_shared_expert_intermediate_size=shared, moe_latent_size=latent)
    theirs = NemotronHMoE(NemotronHConfig(n_routed_experts=5, **sizes, **SIZES))
    ours = dict(hidden=32, inner=24, activation=SQUARED_RELU, shared_width=shared, latent=latent)
    routing = Routing(count=5, per_token=2, scoring="sigmoid")
    check(theirs, lambda partition: MoEBlock("b", partition, routing, **ours), tmp_path)


def test_a_gated_shared_expert(tmp_path):
    def build(partition):
        shared = MLP("b.shared_expert", 32, 40, partition)
        options = dict(hidden=32, inner=24, shared_mlp=shared, shared_gate="b.shared_expert_gate")
        return MoEBlock("b", partition, Routing(count=5, per_token=2), **options)

    config = Qwen3_5MoeTextConfig(num_experts=5, shared_expert_intermediate_size=40, **SIZES)
    check(Qwen3_5MoeSparseMoeBlock(config), build, tmp_path)

"""INT4 copies of small checkpoints, each beside a twin with the same weights in float32."""

import re
import zlib
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from tests.models.quantized import LINEARS, write_twins


class Rounded(NamedTuple):
    codes: torch.Tensor  # [outputs, inputs]
    steps: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor
    groups: torch.Tensor  # of each input

    @property
    def weight(self):
        return (self.codes - self.zeros[:, self.groups]) * self.steps[:, self.groups].float()


def rounded(weight, size, *, symmetric=False, seed=None):
    """With a seed, groups are scattered over the inputs, as by an activation order."""
    groups = torch.arange(weight.shape[1]) // size
    if seed is not None:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed))]
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([f(part, 1) for part in parts], 1) for f in (torch.amin, torch.amax))
    steps = ((high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / steps).round().clamp(1, 15)
    codes = ((weight / steps[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return Rounded(codes.long(), steps, zeros.long(), groups)


def words(codes, places=(0, 1, 2, 3, 4, 5, 6, 7)):
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 8))
    return (padded.unflatten(1, (-1, 8))[..., places] << 4 * torch.arange(8)).sum(2).int()


def awq(r):
    woven = 0, 2, 4, 6, 1, 3, 5, 7
    return dict(qweight=words(r.codes.T, woven), qzeros=words(r.zeros.T, woven), scales=r.steps.T)


def gptq(r, less=0x11111111):
    zeros = words(r.zeros.T) - less
    return dict(qweight=words(r.codes).T, qzeros=zeros, scales=r.steps.T, g_idx=r.groups.int())


def compressed(r):
    tensors = dict(weight_packed=words(r.codes), weight_scale=r.steps)
    if (r.zeros != 8).any():
        tensors["weight_zero_point"] = words(r.zeros.T).T
    if (r.groups.diff() < 0).any():
        tensors["weight_g_idx"] = r.groups.int()
    return tensors | dict(weight_shape=torch.tensor(r.codes.shape))


def compressed_config(size, **more):
    weights = dict(type="int", num_bits=4, strategy="group" if size else "channel", group_size=size)
    groups = dict(group_0=dict(targets=["Linear"], weights=weights | more))
    return dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=groups)


AWQ = dict(quant_method="awq", bits=4, group_size=64, version="GEMM", zero_point=True)
GPTQ = dict(quant_method="gptq", bits=4, group_size=128, desc_act=False, sym=False)
# The config, what is stored, the size of a group, and whether it is symmetric and scattered.
SCHEMES = {
    "awq": (AWQ, awq, 64, False, False),
    "gptq": (GPTQ, gptq, 128, False, False),
    "gptq v2": (GPTQ | dict(checkpoint_format="gptq_v2"), lambda r: gptq(r, 0), 128, False, False),
    "gptq ordered": (GPTQ | dict(desc_act=True, group_size=64), gptq, 64, False, True),
    "w4a16": (compressed_config(32, symmetric=True), compressed, 32, True, False),
    "w4a16 by channel": (compressed_config(None, symmetric=False), compressed, 9999, False, False),
    "w4a16 ordered": (compressed_config(32, actorder="group"), compressed, 32, True, True),
}


def write_int4(source, folder, scheme, store=None, owner=r"\.\w+\.weight$"):
    """Linears whose names are equal without `owner` have the same activation order."""
    config, own, size, symmetric, scattered = SCHEMES[scheme]
    narrow, wide = {}, load_file(source / "model.safetensors")
    for name, weight in wide.items():
        if re.search(LINEARS, name) and "vision_tower" not in name:  # as published checkpoints do
            seed = zlib.crc32(re.sub(owner, "", name).encode()) if scattered else None
            wide[name] = (result := rounded(weight, size, symmetric=symmetric, seed=seed)).weight
            stored = (store or own)(result).items()
            narrow |= {name.removesuffix("weight") + key: t.contiguous() for key, t in stored}
        else:
            narrow[name] = weight
    return write_twins(source, folder, narrow, wide, config)

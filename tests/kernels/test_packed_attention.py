"""Attention within packed inputs, against attention written out for one input at a time."""

import numpy as np
import pytest
import torch

from aserve.kernels.packed_attention import reference, triton
from aserve.kernels.packed_attention.reference import Pattern
from tests.kernels.cases import BOUNDS, DEVICE, HALF, normal

LENGTHS = np.array([1, 64, 7, 150, 7])


def written_out(q, k, v, pattern, bias):
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / q.shape[2] ** 0.5
    if bias is not None:
        scores += bias[:, : len(q), : len(q)]
    positions = torch.arange(len(q), device=DEVICE)
    ahead = positions - positions[:, None]
    hidden = (ahead.abs() > (pattern.reach or len(q))) | ((ahead > 0) & pattern.causal)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)


@pytest.mark.parametrize(
    ("pattern", "biased", "size", "dtype"),
    [
        (Pattern(), True, 64, HALF),
        (Pattern(causal=True), False, 80, torch.float32),
        (Pattern(reach=5), False, 8, HALF),
        (Pattern(causal=True, reach=70), True, 16, torch.float32),
    ],
)
def test_each_input_attends_to_itself(pattern, biased, size, dtype):
    qkv = normal(int(LENGTHS.sum()), 4, size, dtype=dtype).split([2, 1, 1], 1)
    bias = normal(2, 192, 192, dtype=dtype) if biased else None
    inputs = zip(*(each.split(LENGTHS.tolist()) for each in qkv), strict=True)
    wanted = torch.cat([written_out(*each, pattern, bias) for each in inputs])
    tiles = torch.from_numpy(triton.query_tiles(LENGTHS)).to(DEVICE)
    for module, work in (triton, tiles), (reference, LENGTHS):
        got = module.attend_packed(*qkv, work, pattern, bias)
        torch.testing.assert_close(got.float(), wanted, atol=4 * BOUNDS[dtype], rtol=0)

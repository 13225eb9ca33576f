"""Convolution, recurrence and gated norm, on one step that has every kind of piece."""

import pytest
import torch

from aserve.kernels.batch import StateCache, StateMetadata
from aserve.kernels.convolution.reference import Convolution
from aserve.kernels.gated_norm.reference import GatedNorm
from aserve.kernels.recurrence.reference import Recurrence
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import BOUNDS, DTYPES, assert_near, ints, normal

REFERENCE, TRITON = torch_kernels(), triton_kernels()
RING, PAGE = 18, 64
# (start, tokens, absorbed): a first token, one that ends a page, one that runs again, and drafts
# after accepted ones that cross a page.
DECODES = [(0, 1, 0), (63, 1, 63), (70, 1, 71), (66, 8, 59)]
PREFILLS = [(0, 2, 0), (62, 140, 62)]
GPU = pytest.mark.gpu


def step(delta_rule, heads, value, groups, key, dtype):
    """The arguments of `convolve`, and the recurrence."""
    pieces, tokens, positions = [], [], []
    for row, (start, count, _) in enumerate(spans := DECODES + PREFILLS):
        pieces.append((len(tokens), row, count, 1 if row < len(DECODES) else count))
        tokens += [(row, offset) for offset in range(count)]
        positions += range(start, start + count)
    last = pieces[-1][0]
    chunks = [(last - 2, 2), (last, 2), (last + 2, 64), (last + 66, 64), (last + 130, 10)]
    snapshots = [[0] * 4, [6, 0, 0, 0], [0] * 4, [7, 0, 0, 0], [0] * 4, [8, 0, 9, 0]]
    lists = tokens, positions, [4, 6, 5], pieces, [span[2] for span in spans], chunks, snapshots
    channels, gates = heads * value + 2 * groups * key, heads * (1 + delta_rule)
    x = normal(len(tokens), channels + gates, dtype=dtype)
    drafts = 0.2 * normal(6, RING, channels + gates, dtype=dtype)
    cache = StateCache(
        normal(10, heads, value, key), normal(10, RING, channels, dtype=dtype), drafts
    )
    cache.states[[0, 4]] = cache.inputs[[0, 4]] = torch.nan  # what an earlier request may have left
    conv = Convolution(
        normal(4, channels) / 2, None if delta_rule else normal(channels), delta_rule
    )
    rate, bias, skip = normal(3, heads)
    rule = Recurrence(
        groups, (2 * rate - 2).exp(), bias.clone(), None if delta_rule else skip.clone()
    )
    metadata = StateMetadata(*map(ints, lists), PAGE)
    return (x[:, :channels], x[:, channels:], conv, cache, metadata), rule


def assert_close(got, wanted, bound):
    got, wanted = (each.double().nan_to_num().flatten(1) for each in (got, wanted))
    assert ((got - wanted).norm(dim=1) <= bound * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize(
    "sizes",
    [
        (False, 2, 40, 1, 16),
        (True, 2, 32, 1, 24),
        pytest.param((False, 128, 80, 8, 128), marks=GPU),
        pytest.param((True, 32, 128, 16, 128), marks=GPU),
    ],
)
def test_a_step_of_decodes_drafts_and_prefills(sizes, dtype):
    outcomes = []
    for kernels in TRITON, REFERENCE:
        arguments, rule = step(*sizes, dtype)
        mixed, (cache, metadata) = kernels.convolve(*arguments), arguments[-2:]
        outcomes.append((mixed, kernels.recur(mixed, rule, cache, metadata), *cache))
    assert not outcomes[0][1].isnan().any()
    for got, wanted in zip(*outcomes, strict=True):
        assert_close(got, wanted, 3 * BOUNDS[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("groups", "size", "gates_first"), [(3, 1280, True), (20, 128, False)])
def test_gated_norm(dtype, groups, size, gates_first):
    x, gate = normal(3, 2 * groups * size, dtype=dtype).chunk(2, dim=1)
    arguments = x.contiguous(), gate, GatedNorm(normal(groups, size), 1e-5, gates_first)
    assert_near(TRITON.gated_norm(*arguments), REFERENCE.gated_norm(*arguments))

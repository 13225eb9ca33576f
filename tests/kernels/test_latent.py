import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.kernels.attention.work_lists import latent_work
from aserve.kernels.latent_attention.reference import Latent
from aserve.kernels.norm.reference import Norm
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import HALF, assert_near, latent_batch, normal

REFERENCE, TRITON = torch_kernels(), triton_kernels()
GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "stored", "heads", "sizes", "interleaved"),
    [
        (HALF, HALF, 3, (32, 16, 16, 64), True),
        (HALF, HALF, 2, (16, 32, 64, 32), False),
        pytest.param(HALF, HALF, 20, (128, 64, 128, 512), True, marks=GPU),
        pytest.param(HALF, HALF, 16, (128, 64, 128, 512), False, marks=GPU),  # wide strips
        pytest.param(HALF, torch.float8_e4m3fn, 16, (128, 64, 128, 512), True, marks=GPU),
    ],
)
@pytest.mark.parametrize("short", [2, 9])  # which leaves few tokens to absorb, or many
def test_attend_latent(dtype, stored, heads, sizes, interleaved, short):
    key, rope, value, rank = sizes
    spans = [(0, 1), (127, 1), (2300, 1), (0, 131), (250, 140), (300, 3), (0, short)]
    batch, slots = latent_batch(spans, splits=60, room=6)
    batch.rotary_positions = 2399 - batch.positions  # they need not be the places in the cache
    items, tiles, absorbed, contexts = batch.latent_work.lengths.tolist()
    assert (tiles, contexts) == (4, 6) and items > absorbed == 6 + short  # the last finds no room
    cache = torch.full((slots, 1, 1, rank + rope), torch.nan, device=batch.slots.device)
    for piece in batch.pieces:
        cache[piece.slots] = normal(len(piece.slots), 1, 1, rank + rope)
    cache, expected = cache.to(stored), cache.to(stored, copy=True)
    up = normal(heads, key + value, rank, dtype=dtype) * rank**-0.5
    latent = Latent(up, key, Norm(normal(rank, dtype=dtype), 1e-6), key**-0.5 / 2, interleaved)
    widths = [heads * (key + rope), rank + rope]
    inputs = normal(len(batch.slots), sum(widths), dtype=dtype).split(widths, dim=1)
    turns = normal(2400, rope // 2)
    angles = torch.cat([turns.cos(), turns.sin()], dim=1)
    got = TRITON.attend_latent(*inputs, cache, angles, latent, batch)
    wanted = REFERENCE.attend_latent(*inputs, expected, angles, latent, batch)
    if stored == dtype:
        assert_near(cache[batch.slots], expected[batch.slots])
        assert_near(got, wanted)
    else:  # a few numbers round the other way
        assert ((got - wanted).float().norm(dim=1) < 0.04 * wanted.float().norm(dim=1)).all()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.tuples(st.integers(0, 900), st.integers(1, 300)), min_size=1, max_size=6),
    st.integers(0, 12),
)
def test_each_token_takes_one_route_over_its_whole_context(spans, room):
    starts, counts = map(list, zip(*spans, strict=True))
    _, items, tokens, tiles, contexts = latent_work([*range(len(spans))], starts, counts, 20, room)
    wanted = [(row, p) for row, (start, n) in enumerate(spans) for p in range(start, start + n)]
    assert len(contexts) <= room and len(items) <= len(wanted) + 20
    got = []
    for token, first, splits in tokens:
        _, row, _, end, *_ = items[first + splits - 1]
        got.append((token, (row, end - 1)))
    for token, line, first, count in tiles:
        row, position, end = contexts[(line + first + count - 1) // 128]
        assert position <= first + count - 1 < end and contexts[line // 128][1] == 0
        got += [(token + n, (row, first + n)) for n in range(count)]
    assert sorted(got) == list(enumerate(wanted))

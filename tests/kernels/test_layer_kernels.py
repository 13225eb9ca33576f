import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.kernels.attention.reference import Softmax
from aserve.kernels.attention.work_lists import decode_items
from aserve.kernels.gemm.cpu import WideningLinear
from aserve.kernels.norm.reference import Norm
from aserve.kernels.rope.reference import HeadNorms
from aserve.kernels.suite import torch_kernels, triton_kernels
from tests.kernels.cases import (
    ACTIVATIONS,
    DTYPES,
    HALF,
    assert_near,
    normal,
    scattered_batch,
    verify_batch,
)

REFERENCE, TRITON = torch_kernels(), triton_kernels()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [72, 4096])
def test_add_norm(dtype, width):
    x, earlier = normal(2, 5, width, dtype=dtype)
    norm = Norm(normal(width, dtype=dtype), 1e-5)
    for residual in None, earlier:
        got = TRITON.add_norm(x, residual, norm)
        wanted = REFERENCE.add_norm(x, residual, norm)
        assert_near(got.plain, wanted.plain)
        assert torch.equal(got.total, wanted.total)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate(dtype, activation):
    gate_up = 4 * normal(3, 2 * 1100, dtype=dtype)
    assert_near(
        TRITON.activate(gate_up, activation), REFERENCE.activate(gate_up.float(), activation)
    )


@pytest.mark.parametrize("columns", [1, 1100])
def test_sigmoid_gate(columns):
    x, gate = normal(3, 1100), normal(3, 1200)[:, -columns:]
    assert_near(TRITON.sigmoid_gate(x, gate), REFERENCE.sigmoid_gate(x, gate))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "normed", "turned"),
    [
        (9, 3, 24, 0, 24),
        (4, 2, 128, 1, 128),
        (4, 2, 32, 1, 32),
        (3, 1, 48, 1, 12),
        (4, 2, 32, 0, 16),
        (4, 2, 32, 0, 0),
    ],
)
def test_rope_write(dtype, heads, kv_heads, size, normed, turned):
    batch, slots = scattered_batch([0, 40], [(14, 5)], 16, kv_heads)
    batch.rotary_positions = 60 - batch.positions  # they need not be the places in the cache
    qkv = normal(7, (heads + 2 * kv_heads + 1) * size, dtype=dtype)[:, :-size]
    norms = HeadNorms(*normal(2, size, dtype=dtype), 1e-6) if normed else None
    angles = normal(64, turned) if turned else None
    cache = normal(slots, 2, kv_heads, size, dtype=dtype)
    expected = cache.clone()
    queries = TRITON.rope_write(qkv, cache, angles, norms, batch)
    assert_near(queries, REFERENCE.rope_write(qkv, expected, angles, norms, batch))
    assert_near(cache, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page_size", "window"),
    [
        (4, 1, 128, 128, None),
        (2, 1, 128, 128, 300),
        (6, 2, 24, 16, None),
        (2, 2, 64, 128, 300),
        (2, 1, 16, 128, 3),
        (2, 1, 32, 128, None),
    ],
)
def test_attention(dtype, heads, kv_heads, size, page_size, window):
    prefills = [(0, 131), (500, 140), (127, 2), (5, 3), (0, 2), (256, 9)]
    decodes = [0, 127, 128, 1500]
    batch, slots = scattered_batch(decodes, prefills, page_size, kv_heads, 12, window)
    assert batch.work.lengths[0] > 4  # the long context is split
    cache = torch.full(
        (slots, 2, kv_heads, size), torch.nan, dtype=dtype, device=batch.slots.device
    )
    for piece in batch.pieces:
        cache[piece.slots] = normal(len(piece.slots), 2, kv_heads, size, dtype=dtype)
    queries = normal(len(batch.slots), heads, size, dtype=dtype)
    arguments = (cache, 2 * size**-0.5, window, batch)
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))
    assert not batch.work.arrivals.any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"), [(4, 1, 128, None), (6, 2, 24, 200), (2, 2, 64, 3)]
)
@pytest.mark.parametrize("overestimate", [0, 31])
def test_attention_with_drafts(dtype, heads, kv_heads, size, window, overestimate):
    spans = [(1500, 5), (0, 2), (126, 1), (120, 19), (380, 8)]
    batch, slots = verify_batch(spans, kv_heads, window, overestimate)
    cache = torch.full(
        (slots, 2, kv_heads, size), torch.nan, dtype=dtype, device=batch.slots.device
    )
    for piece in batch.pieces:
        cache[piece.slots] = normal(len(piece.slots), 2, kv_heads, size, dtype=dtype)
    queries = normal(len(batch.slots), heads, size, dtype=dtype)
    arguments = (cache, 2 * size**-0.5, window, batch)
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("size", "window", "sinks", "cap"),
    [
        (64, 128, True, None),
        (64, None, True, 2.0),
        (256, 200, False, 2.0),
        (512, None, False, None),
    ],
)
def test_attention_with_sinks_caps_and_wide_heads(size, window, sinks, cap, drafts):
    batch, slots = scattered_batch([0, 300], [(0, 2), (126, 20)], 128, 2, 8, window)
    if drafts:
        batch, slots = verify_batch([(0, 2), (300, 5)], 2, window, 0)
    cache, queries = (
        normal(slots, 2, 2, size, dtype=HALF),
        normal(len(batch.slots), 4, size, dtype=HALF),
    )
    softmax = Softmax(4 + normal(4) if sinks else None, cap)
    arguments = (cache, 2 * size**-0.5, window, batch, softmax)
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))


@pytest.mark.parametrize("window", [None, 70])
def test_wide_heads_take_shorter_tiles_on_a_small_card(monkeypatch, window):
    monkeypatch.setattr("aserve.kernels.attention.triton.fits_large_tiles", lambda _: False)
    batch, slots = scattered_batch([5], [(0, 2), (100, 200)], 128, 1, 2, window)
    cache, queries = normal(slots, 2, 1, 512, dtype=HALF), normal(203, 1, 512, dtype=HALF)
    arguments = (cache, 0.1, window, batch)
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))


def test_normalized_values_and_queries_with_no_keys():
    batch, slots = scattered_batch([0, 40], [(14, 5)], 16, 2)
    qkv, angles, cache = normal(7, 8, 32), normal(64, 32), normal(slots, 2, 2, 32)
    query, key, value = normal(3, 32)
    norms, expected = HeadNorms(query, key, 1e-6, value), cache.clone()
    for kernels in TRITON, REFERENCE:
        queries = kernels.rope_queries(qkv[:, :4].contiguous(), angles, norms, batch)
        held = cache if kernels is TRITON else expected
        assert_near(queries, kernels.rope_write(qkv.flatten(1), held, angles, norms, batch))
    assert_near(cache, expected)


@pytest.mark.gpu
def test_merged_splits_give_the_same_bits_every_time():
    batch, slots = scattered_batch([9000, 30, 4000, 700], [], 128, 8, splits=66)
    cache = normal(slots, 2, 8, 128, dtype=torch.bfloat16)
    queries = normal(2, 4, 32, 128, dtype=torch.bfloat16)
    first = [TRITON.attend(each, cache, 0.1, None, batch) for each in queries]
    assert_near(first[0], REFERENCE.attend(queries[0].float(), cache, 0.1, None, batch))
    again = [TRITON.attend(queries[n % 2], cache, 0.1, None, batch) for n in range(2000)]
    assert all(torch.equal(output, first[n % 2]) for n, output in enumerate(again))


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 200_000), max_size=40),
    st.integers(1, 600),
    st.none() | st.integers(1, 32),
)
def test_decode_items_cover_each_context_once(positions, target, mergers):
    rows = np.arange(len(positions), dtype=np.int32)[::-1]
    items = decode_items(rows, np.array(positions, np.int32), target, None, mergers)
    assert len(items) <= len(positions) + target
    for token, position in enumerate(positions):
        indices = np.flatnonzero(items[:, 0] == token)
        _, row, begin, end, first, splits, _ = items[indices].T
        assert {*row} == {rows[token]} and {*first} == {indices[0]} and {*splits} == {len(indices)}
        assert [0, *end] == [*begin, position + 1] and (begin < end).all()


@pytest.mark.parametrize(("mergers", "splits"), [(None, 235), (8, 94), (2, 53), (1, 37)])
def test_few_kv_heads_merge_fewer_splits(mergers, splits):
    rows, positions = np.array([[0], [29999]], np.int32)
    assert len(decode_items(rows, positions, 400, None, mergers)) == splits


@pytest.mark.parametrize("tokens", [1, 9])
def test_widening_linear(tokens):
    x, weight, bias = (
        normal(*shape, dtype=torch.bfloat16).cpu()
        for shape in ((tokens, 700), (1600, 700), (1600,))
    )
    assert_near(WideningLinear()(x, weight, bias), x.double() @ weight.double().T + bias)

"""The kernels of DeepSeek V3.2 and V4, against their references."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from aserve.kernels.deep_gemm import indexer as deep_indexer
from aserve.kernels.deep_gemm.backend import import_deep_gemm
from aserve.kernels.gemm.reference import FP8
from aserve.kernels.hyper_connection.reference import Mixing, Streams
from aserve.kernels.indexer import triton as indexer
from aserve.kernels.norm.reference import Norm
from aserve.kernels.sparse_attention.reference import Context, Heads
from aserve.kernels.suite import torch_kernels, triton_kernels
from aserve.kernels.vector_cache.reference import Transform, VectorCache
from tests.kernels.cases import DTYPES, HALF, assert_near, ints, matrix_in, normal, scattered_batch

REFERENCE, TRITON = torch_kernels(), triton_kernels()
GPU = pytest.mark.gpu
DEEP = [GPU, pytest.mark.skipif(not find_spec("deep_gemm"), reason="needs deep_gemm")]
SPANS = [(0, 1), (127, 1), (700, 1), (0, 9), (250, 8)]


def step(spans=SPANS):
    metadata, _ = scattered_batch([], spans, 128, 1)
    rows = [row for row, (_, count) in enumerate(spans) for _ in range(count)]
    metadata.rows = ints([[row, -1] for row in rows])[:, 0]
    metadata.rotary_positions = metadata.positions + 3
    return metadata


def cache(metadata, size, ratio=1, dtype=HALF):
    """Entries that no token of the step sees are NaN, as stale ones may be."""
    per_page = 128 // ratio
    pool = torch.full((metadata.page_table.numel(), per_page * size + 32), torch.nan)
    pages = pool.to(metadata.rows.device)[:, 16:-16].unflatten(1, (per_page, size))
    vectors = VectorCache(pages, ratio, metadata)
    for row, piece in enumerate(metadata.pieces):
        entries = torch.arange(len(piece.slots) // ratio, device=pages.device)
        pages[vectors.places(row, entries)] = normal(len(entries), size)
    return vectors._replace(pages=pages._base.to(dtype)[:, 16:-16].view_as(pages))


def angles(size):
    turns = normal(2000, size // 2)
    return torch.cat([turns.cos(), turns.sin()], dim=1)


def transforms(size):
    weight, bias = normal(2, size)
    return [
        Transform(),
        Transform(angles(16), size - 16, eps=1e-3),
        Transform(angles(16), size - 16, inverse=True),
        Transform(angles(16), size - 16, eps=1e-3, weight=weight[:-16]),
        Transform(angles(16), 0, interleaved=False, eps=1e-3, weight=weight, bias=bias),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", range(5))
def test_transform_heads_and_write_vectors(dtype, kind):
    metadata, transform = step([(0, 1), (126, 3)]), transforms(48)[kind]
    x = normal(4, 4 * 48, dtype=dtype)[:, 48:].unflatten(1, (3, 48))
    assert_near(*(k.transform_heads(x, transform, metadata) for k in (TRITON, REFERENCE)))
    got, wanted = (cache(metadata, 48, dtype=dtype) for _ in range(2))
    TRITON.write_vectors(x[:, 1], transform, got)
    REFERENCE.write_vectors(x[:, 1], transform, wanted)
    assert_near(got.pages.nan_to_num(1).flatten(0, 1), wanted.pages.nan_to_num(1).flatten(0, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ratio", "overlap"), [(4, 2), (128, 1), (2, 1)])
def test_compress(dtype, ratio, overlap):
    metadata, transform = step(), transforms(48)[3]
    width, bias = 2 * overlap * 48, normal(ratio, overlap * 48)
    x = normal(len(metadata.rows), 16 + width, dtype=dtype)[:, 16:]
    inputs = [cache(metadata, width, dtype=dtype) for _ in range(2)]
    got, wanted, before = (cache(metadata, 48, ratio, dtype) for _ in range(3))
    TRITON.compress(x, inputs[0], bias, transform, got)
    REFERENCE.compress(x, inputs[1], bias, transform, wanted)
    assert torch.equal(*(each.pages.nan_to_num(1) for each in inputs))
    got, wanted, before = (c.pages.nan_to_num(1).flatten(0, 1) for c in (got, wanted, before))
    assert_near(got, wanted)
    assert (got != before).any(1).sum() == ((metadata.positions + 1) % ratio == 0).sum()


@pytest.mark.parametrize(("ratio", "most"), [(1, 24), (4, 3), (4, 64)])
@pytest.mark.parametrize("tied", [False, True])
def test_choose_entries(monkeypatch, ratio, most, tied):
    """With one head, half the scores are 0, and a negative weight makes those the best."""
    monkeypatch.setattr(indexer, "SCORES", 4000 // ratio)
    monkeypatch.setattr(indexer, "_RANKED", 256)
    metadata, heads = step([(0, 1), (700, 1), (0, 5), (254, 3)]), 1 if tied else 20
    keys = cache(metadata, 24, ratio)
    queries, weights = normal(10, heads, 24, dtype=HALF), normal(10, 40, dtype=HALF)[:, -heads:]
    got = TRITON.choose_entries(queries, weights, keys, most)
    assert torch.equal(got, REFERENCE.choose_entries(queries, weights, keys, most))
    assert torch.equal((got >= 0).sum(1), ((metadata.positions + 1) // ratio).clamp(max=most))


def flat_logits(queries, keys, weights, starts, ends, max_seqlen_k):
    """What DeepGEMM's `fp8_mqa_logits` computes."""
    scores = torch.full((len(queries), max_seqlen_k), torch.nan, device=queries.device)
    for token, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        matches = (queries[token].float() @ keys[0][start:end].float().T).relu()
        scores[token, : end - start] = weights[token] @ matches * keys[1][start:end]
    return scores


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=DEEP)])
def test_deep_gemm_scores_the_prefills_that_fit_its_buffer(monkeypatch, real):
    """A decode, a prefill, one that needs no scores, another, and one that finds no room."""
    monkeypatch.setattr(indexer, "SCORES", 8 * 192)
    monkeypatch.setattr(deep_indexer, "SHORTEST", 3)
    library = import_deep_gemm() if real else SimpleNamespace(fp8_mqa_logits=flat_logits)
    metadata = step([(700, 1), (253, 5), (0, 4), (400, 3), (300, 3)])
    keys, most = cache(metadata, 128, 4), 32
    queries, weights = normal(16, 32, 128, dtype=HALF), normal(16, 40, dtype=HALF)[:, -32:]
    scorer = deep_indexer.prepare(library, queries, weights, keys, most)
    scored = scorer(slice(0, 8))[1]
    assert scored.tolist() == [False] + [True] * 5 + [False] * 4 + [True] * 3 + [False] * 3
    got = indexer.choose_entries(queries, weights, keys, most, scorer)
    wanted = REFERENCE.choose_entries(queries, weights, keys, most)
    assert torch.equal(got[~scored], wanted[~scored])
    # FP8 changes the order of scores that nearly tie. A random choice would share half at most.
    assert (got[:, :, None] == wanted[:, None]).any(2)[scored].sum(1).min() >= most - 4


@pytest.mark.parametrize("form", ["plain", "fp8", "block fp8"])
@pytest.mark.parametrize("tokens", [1, 2, 20, pytest.param(300, marks=GPU)])
def test_multiply_by_group(form, tokens):
    x, matrix = normal(tokens, 3, 272, dtype=HALF), matrix_in(form, 3 * 20, 272)
    assert_near(*(k.multiply_by_group(x, matrix) for k in (TRITON, REFERENCE)))


@pytest.mark.parametrize(
    ("dtype", "stored", "heads", "size"),
    [
        (torch.float32, torch.float32, 3, 48),
        (HALF, HALF, 20, 64),
        pytest.param(HALF, HALF, 64, 512, marks=GPU),
        pytest.param(HALF, FP8, 128, 512, marks=GPU),
    ],
)
@pytest.mark.parametrize("spans", [SPANS, [(700, 1)]], ids=["whole", "split"])
@pytest.mark.parametrize("kind", ["window", "all entries", "chosen entries", "latents"])
def test_attend_sparse(dtype, stored, heads, size, spans, kind):
    metadata, latents = step(spans), kind == "latents"
    tokens, width = len(metadata.rows), size + 16 * latents
    entries = cache(metadata, width, 1 if latents else 4, stored)
    index = normal(tokens, 4, width, dtype=dtype), normal(tokens, 4, dtype=dtype)
    chosen = None if kind == "all entries" else REFERENCE.choose_entries(*index, entries, 40)
    both = [Context(cache(metadata, width, 1, stored), 40), Context(entries, chosen=chosen)]
    contexts = both[1:] if latents else both[:1] if kind == "window" else both
    queries, rule = normal(tokens, heads, width, dtype=dtype), Heads(size, size**-0.5)
    if not latents:
        rule = Heads(size, size**-0.5, normal(heads), transforms(size)[2])
    assert_near(*(k.attend_sparse(queries, contexts, rule) for k in (TRITON, REFERENCE)))


def mixing(count, hidden, last=False):
    outputs = count if last else count * (count + 2)
    weight = normal(outputs, count * hidden) * (count * hidden) ** -0.5
    return Mixing(weight, normal(outputs), normal(3), 20, 1e-3, 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "count", "last"), [(5, 4, False), (2, 3, False), (1, 4, True)])
@pytest.mark.parametrize("first", [True, False])
def test_hyper_connections(dtype, tokens, count, last, first):
    streams = Streams(normal(tokens, count * 80, dtype=dtype))
    if not first:
        output = normal(tokens, 80, dtype=dtype)
        streams = Streams(streams.values, normal(tokens, 1 + count, count), output)
    norm = Norm(normal(80, dtype=dtype), 1e-3, "both")
    (got, (values, weights, _)), (wanted, expected) = (
        kernels.collapse_streams(streams, mixing(count, 80, last), norm)
        for kernels in (TRITON, REFERENCE)
    )
    assert_near(got.plain, wanted.plain)
    assert torch.allclose(got.scales, wanted.scales, rtol=2e-2)
    assert_near(values, expected.values)
    assert_near(TRITON.expand_streams(streams), expected.values)
    if last:
        assert weights is expected.weights is None
        return
    assert torch.allclose(weights, expected.weights, atol=1e-5 if dtype == torch.float32 else 5e-3)

"""Inputs for kernels, which run on the GPU if there is one and else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from aserve.kernels.activation.reference import GEGLU, SQUARED_RELU, SWIGLU, Activation
from aserve.kernels.attention.work_lists import (
    decode_items,
    latent_work,
    prefill_tiles,
    verify_items,
)
from aserve.kernels.batch import AttentionMetadata, LatentWork, Piece, WorkLists
from aserve.kernels.gemm.mxfp4_layout import arrange
from aserve.kernels.gemm.packed_layout import arrange_int4, arrange_nvfp4
from aserve.kernels.gemm.reference import FP8, Matrix

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's `tl.dot` is wrong in BF16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
CLAMPED = Activation("clamped swiglu", alpha=1.7, limit=1.5, up_offset=1.0)
ACTIVATIONS = [SWIGLU, GEGLU, SQUARED_RELU, CLAMPED]
BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def normal(*shape, dtype=torch.float32):
    generator = torch.Generator(DEVICE).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(np.array(values), dtype=torch.int32, device=DEVICE)


def assert_near(got, wanted):
    """By token, so that one wrong token cannot hide among many."""
    error = (got.double() - wanted.double()).flatten(1).norm(dim=1)
    assert (error <= BOUNDS[got.dtype] * wanted.double().flatten(1).norm(dim=1)).all()


def scattered_batch(decodes, prefills, page_size, kv_heads, splits=8, window=None):
    """A step on shuffled pages, and how many slots its cache needs.

    `decodes` holds positions, and `prefills` holds (start, count).
    """
    spans = [(position, 1) for position in decodes] + prefills
    row_pages = max(start + count for start, count in spans) // page_size + 1
    table = ints(np.random.default_rng(0).permutation(len(spans) * row_pages)).view(len(spans), -1)
    pieces, rows, positions = [], [], []
    for row, (start, count) in enumerate(spans):
        slots = table[row, :, None] * page_size + torch.arange(page_size, device=DEVICE)
        pieces.append(Piece(slice(len(rows), len(rows) + count), slots.flatten()[: start + count]))
        rows += [row] * count
        positions += range(start, start + count)
    rows, positions, n = ints(rows), ints(positions), len(decodes)
    items = decode_items(np.arange(n, dtype=np.int32), np.array(decodes, np.int32), splits, window)
    starts, counts = [s for s, _ in prefills], [c for _, c in prefills]
    tiles = prefill_tiles(n, list(range(n, len(spans))), starts, counts)
    padded = np.concatenate([items, np.full((n + splits - len(items), items.shape[1]), -1)])
    work = WorkLists(
        lengths=ints([len(items), len(tiles), 0]),
        items=ints(padded),
        tiles=ints(tiles),
        arrivals=ints([0] * len(padded) * kv_heads),
    )
    slots = table[rows, positions // page_size] * page_size + positions % page_size
    batch = AttentionMetadata(positions, positions, slots, table, page_size, pieces, work)
    return batch, table.numel() * page_size


def verify_batch(spans, kv_heads, window, overestimate):
    """Decodes with drafts, whose starts the host believes to be `overestimate` later."""
    batch, slots = scattered_batch([], spans, 128, kv_heads)
    starts, counts = [start + overestimate for start, _ in spans], [count for _, count in spans]
    items, merges = verify_items([*range(len(spans))], starts, counts, 12, window)
    lengths = ints([len(items), 0, len(merges)])
    batch.work = WorkLists(lengths, ints(items), ints([]), batch.work.arrivals, ints(merges))
    return batch, slots


def latent_batch(spans, splits, room):
    """The same for latent attention, from each piece's (start, count)."""
    batch, slots = scattered_batch([], spans, 128, 1)
    starts, counts = map(list, zip(*spans, strict=True))
    lists = latent_work(list(range(len(spans))), starts, counts, splits, room)
    batch.latent_work = LatentWork(*map(ints, lists))
    return batch, slots


def matrix_in(form, *shape, dtype=HALF):
    """Random weights that keep their inputs' size, with scales that all differ."""
    *lines, inputs = shape
    size = inputs**-0.5
    scales = size * (normal(*lines).abs() + 0.5)
    if form == "plain":
        return Matrix.plain((size * normal(*shape)).to(dtype))
    if form == "nvfp4":
        codes = (1e4 * normal(*shape)).int().to(torch.uint8) % 16
        blocks = (normal(*lines, inputs // 16).abs() + 0.5).to(FP8)
        return Matrix(form, *arrange_nvfp4(codes, blocks, scales / 4), dtype, inputs=inputs)
    if form.startswith("int4"):  # then the size of a group, and "symmetric" if it is
        codes, groups = (1e4 * normal(*shape)).int().to(torch.uint8) % 16, torch.arange(inputs)
        groups //= int(form.split()[1])
        steps = size / 8 * (normal(*lines, int(groups[-1]) + 1).abs() + 0.5)
        zeros, symmetric = codes[..., : steps.shape[-1]], "symmetric" in form
        *parts, _ = arrange_int4(codes, steps, 0 * zeros + 8 if symmetric else zeros, groups)
        return Matrix("int4", *parts, dtype, inputs=inputs, symmetric=symmetric)
    if form == "mxfp4":
        codes = (1e4 * normal(*lines, inputs // 32, 16)).int().to(torch.uint8)
        exponents = (121 + normal(*lines, inputs // 32)).to(torch.uint8)
        return Matrix(form, *arrange(codes, exponents), dtype)
    if form == "block fp8":
        blocks = size * (normal(*lines, -(-inputs // 128)).abs() + 0.5)
        return Matrix(form, normal(*shape, dtype=FP8), None, blocks, dtype, True)
    return Matrix("fp8", normal(*shape, dtype=FP8), scales, None, dtype, form == "fp8")

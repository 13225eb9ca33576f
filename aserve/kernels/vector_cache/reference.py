"""Normalize and rotate vectors, and keep them in a paged cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.batch import AttentionMetadata
from aserve.kernels.rope.reference import to_cache


class VectorCache(NamedTuple):
    """Entry n of a request is complete, and visible, from position (n + 1) * ratio - 1 on."""

    pages: Tensor  # [pages, entries of a page, size]; other caches lie between its pages
    ratio: int  # tokens to an entry
    metadata: AttentionMetadata

    def places(self, rows: Tensor | int, entries: Tensor) -> tuple[Tensor, Tensor]:
        """An index into `pages`."""
        per_page = self.pages.shape[1]
        return self.metadata.page_table[rows, entries // per_page], entries % per_page

    def read(self, rows: Tensor | int, entries: Tensor) -> Tensor:
        return self.pages[self.places(rows, entries)].float()


class Transform(NamedTuple):
    """An optional norm, and then an optional rotation of some of a vector's numbers."""

    angles: Tensor | None = None  # [positions, cosines + sines]
    start: int = 0  # the first number that is rotated
    interleaved: bool = True  # whether rotation pairs neighbours, not halves
    inverse: bool = False
    eps: float | None = None  # with it, the vector is normalized
    weight: Tensor | None = None  # if it is shorter than the vector, so is the normalized part
    bias: Tensor | None = None  # makes it a LayerNorm, which subtracts the mean


def transform_heads(x: Tensor, transform: Transform, metadata: AttentionMetadata) -> Tensor:
    """`x` is [tokens, heads, size]."""
    return transformed(x, transform, metadata.rotary_positions[:, None]).to(x.dtype)


def write_vectors(x: Tensor, transform: Transform, cache: VectorCache) -> None:
    """Store an entry for each token."""
    metadata, size = cache.metadata, cache.metadata.page_size
    vectors = to_cache(transformed(x, transform, metadata.rotary_positions), cache.pages)
    cache.pages[metadata.slots // size, metadata.slots % size] = vectors


def transformed(x: Tensor, transform: Transform, positions: Tensor) -> Tensor:
    """In float32."""
    angles, start, interleaved, inverse, eps, weight, bias = transform
    x = x.to(torch.float32, copy=True)
    if eps is not None:
        part = x if weight is None else x[..., : len(weight)]
        if bias is not None:
            part -= part.mean(-1, keepdim=True)
        part *= torch.rsqrt(part.square().mean(-1, keepdim=True) + eps)
        if weight is not None:
            part *= weight
        if bias is not None:
            part += bias
    if angles is not None:
        cos, sin = angles[positions].chunk(2, dim=-1)
        sin, part = -sin if inverse else sin, x[..., start : start + angles.shape[1]]
        low, high = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, dim=-1)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return x


def pieces(metadata: AttentionMetadata) -> Iterator[tuple[int, slice, Tensor]]:
    """The row of each of the step's requests, where its tokens lie, and their positions."""
    assert metadata.rows is not None
    end = 0
    rows, counts = metadata.rows.unique_consecutive(return_counts=True)
    for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
        tokens, end = slice(end, end + count), end + count
        yield row, tokens, metadata.positions[tokens]

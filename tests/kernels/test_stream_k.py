"""Gluon has no interpreter, but the schedule is integer arithmetic that also runs as Python."""

from collections import defaultdict
from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import triton

from aserve.kernels.gemm import stream_k


@pytest.fixture
def pieces_of(monkeypatch):
    for name in "own_rank", "_share_start", "count_pieces", "find_piece":
        monkeypatch.setattr(stream_k, name, getattr(stream_k, name).fn)
    monkeypatch.setattr(stream_k, "_BAND", stream_k._BAND.value)

    def pieces(program, programs, work):
        grid = dict(program_id=lambda _: program, num_programs=lambda _: programs)
        language = SimpleNamespace(**grid, minimum=min, maximum=max, cdiv=triton.cdiv)
        monkeypatch.setattr(stream_k, "gl", language)
        return [stream_k.find_piece(n, work) for n in range(stream_k.count_pieces(work))]

    return pieces


@pytest.mark.parametrize(("depth", "chunks"), [(128, 1), (256, 1), (256, 2), (128, 19), (256, 56)])
def test_each_chunk_is_taken_once_and_a_tile_by_neighbours(pieces_of, depth, chunks):
    for tiles, strips in product((1, 2, 9, 33), (1, 4, 16, 33, 112, 132)):
        programs, sharers = stream_k.plan_programs(tiles * strips, depth * chunks, 132)
        work, taken = stream_k.Work(tiles, strips, chunks, sharers), defaultdict(list)
        for rank in range(programs):
            pieces = pieces_of(programs - 1 - rank, programs, work)
            assert sum(start > 0 for *_, start, _ in pieces) <= (rank < sharers)
            for tile, strip, start, stop in pieces:
                assert start < stop
                taken[tile, strip].append((rank, start, stop))
        assert taken.keys() == {*product(range(tiles), range(strips))}
        for parts in taken.values():
            assert (parts[0][1], parts[-1][2]) == (0, chunks)
            assert all((a[0] + 1, a[2]) == b[:2] for a, b in pairwise(parts))

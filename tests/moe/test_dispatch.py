"""Every way of dispatching against all experts on one rank, and the bytes that each one moves."""

from types import SimpleNamespace

import pytest
import torch

from aserve.core.errors import EngineError
from aserve.kernels.dispatch import triton as kernels
from aserve.kernels.experts.reference import Choices, Routing
from aserve.moe.dispatch import FixedAllToAll, VariableAllToAll
from aserve.moe.peer_dispatch import PeerDispatch, open_peer_dispatch
from tests.moe.ranks_as_threads import Ranks

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
ROUTING, WIDTH, MOST = Routing(count=26, per_token=3), 24, 6
WAYS = ["variable", "fixed", pytest.param("peer", marks=interpreted)]


def workspace(allocate, rank, ranks, patience=1):
    return kernels.Workspace.create(
        allocate, rank, ranks, torch.empty(MOST, WIDTH), ROUTING, patience
    )


def open_dispatch(way, group, share):
    if way == "peer":
        return PeerDispatch(group, share, workspace(group.shared, share.ep_rank, len(share.spread)))
    return {"variable": VariableAllToAll, "fixed": FixedAllToAll}[way](group, share)


def experts_from(first, seen=None):
    """Expert e multiplies by e + 1."""

    def experts(x, choices):
        chosen = choices.experts >= 0
        if seen is not None:
            seen.append(int(chosen.sum()))
        factors = torch.where(chosen, (choices.experts + first + 1) * choices.shares, 0)
        return x.plain * factors.sum(1, keepdim=True)

    return experts


def tokens_of(seed, count):
    generator = torch.Generator().manual_seed(seed)
    shares, chosen = torch.rand(count, ROUTING.count, generator=generator).topk(ROUTING.per_token)
    return torch.randn(count, WIDTH, generator=generator), Choices(chosen.int(), shares)


@pytest.mark.parametrize(("dp", "tp"), [(3, 1), (2, 2)])
@pytest.mark.parametrize("way", WAYS)
def test_unequal_batches_get_their_experts_sums_and_padding_reaches_none(monkeypatch, way, dp, tp):
    steps, seen = [(5, 0, 2), (1, 6, 0), (0, 1, 1)], []  # real tokens, by group

    def work(group, share):
        dispatch, own, results = open_dispatch(way, group, share), share.ep_rank // tp, []
        for number, counts in enumerate(steps):
            x, choices = tokens_of(10 * number + own, min(counts[own] + 1, MOST))
            dispatch.padding = torch.arange(MOST) >= counts[own]
            dispatch.least_tokens = MOST * dispatch.equal_slices
            results.append(dispatch("block", x, choices, experts_from(share.own.start, seen)))
        return results

    found = Ranks(monkeypatch, dp, tp).run(ROUTING.count, work)
    for number, counts in enumerate(steps):
        for own, real in enumerate(counts[:dp]):
            x, choices = tokens_of(10 * number + own, min(real + 1, MOST))
            wanted = experts_from(0)(SimpleNamespace(plain=x), choices)
            wanted[real:] = 0
            reduced = sum(found[own * tp + index][number] for index in range(tp))
            torch.testing.assert_close(reduced, wanted)
    assert sum(seen) == ROUTING.per_token * sum(sum(counts[:dp]) for counts in steps)


def bytes_dispatched(monkeypatch, way, ep, needed):
    """Both ways, for a token whose three experts are on `needed` ranks, apart from any counts."""
    ranks = Ranks(monkeypatch, ep)

    def work(group, share):
        dispatch, (x, choices) = open_dispatch(way, group, share), tokens_of(share.ep_rank, 2)
        chosen = [share.spread[place % needed][place // needed] for place in range(3)]
        choices.experts[:] = torch.tensor(chosen)
        dispatch.exchange(x, choices, experts_from(share.own.start))
        return group.sent_bytes - 8 * ep * (way == "variable")

    sent = sum(ranks.run(ROUTING.count, work))
    if way == "peer":  # the buffers began as zeros, and each weight came with an expert's number
        rows, _, shares, sums, _ = (torch.cat(parts) for parts in ranks.buffers.values())
        sent = 4 * sum(int(each.count_nonzero()) for each in (rows, shares, shares, sums))
    return sent / (ep * 2)


@pytest.mark.parametrize("way", WAYS)
def test_bytes_grow_with_the_ranks_that_a_token_needs_and_not_with_ep(monkeypatch, way):
    round_trip = 4 * (2 * WIDTH + 2 * 3)
    for ep, needed in (2, 1), (8, 1), (4, 3):
        ranks_reached = ep if way == "fixed" else needed
        assert bytes_dispatched(monkeypatch, way, ep, needed) == ranks_reached * round_trip


@interpreted
@pytest.mark.parametrize("faulty", [False, True])
def test_peer_memory_is_used_only_if_it_agrees_with_the_all_to_all(monkeypatch, faulty):
    ranks = Ranks(monkeypatch, 2)
    add_sums = kernels.add_sums
    monkeypatch.setattr(
        kernels, "add_sums", lambda e, space: add_sums(e, space) * (1 + faulty * space.rank / 8)
    )
    largest = torch.empty(MOST, WIDTH, device="meta")
    for opened in ranks.run(ROUTING.count, lambda *a: open_peer_dispatch(*a, ROUTING, largest, 1)):
        assert "failed its start-up check" in opened if faulty else isinstance(opened, PeerDispatch)


@interpreted
def test_a_barrier_signals_every_peer_and_names_one_that_never_comes():
    def allocate(shape, dtype, fill):
        return [torch.full(shape, fill, dtype=dtype) for _ in range(3)]

    space = workspace(allocate, 1, 3, patience=5e-6)
    dispatch = PeerDispatch(SimpleNamespace(ranks=[4, 6, 8]), SimpleNamespace(ep_rank=1), space)
    space.flags[1][:] = torch.tensor([2, 0, 1])  # the first peer is a barrier ahead
    kernels.barrier(space)
    assert [int(flags[1]) for flags in space.flags] == [1, 1, 1]
    dispatch.watch()()
    for _ in range(2):
        kernels.barrier(space)
    assert [int(flags[1]) for flags in space.flags] == [2, 2, 2]
    with pytest.raises(EngineError, match="Rank 6 gave up waiting for rank 8"):
        dispatch.watch()()

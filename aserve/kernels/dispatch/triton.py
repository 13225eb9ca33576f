"""Dispatch and combine by writes into the peers' memory. The host reads nothing, so graphs replay.

Its reference is the all-to-all in `aserve/moe/dispatch.py`. A layer runs, on every rank:

    send_tokens, barrier, the rank's experts, return_sums, barrier, add_sums

All ranks pass equally many rows. Row t of rank r has the *slot* r * rows + t in every inbox, but is
written only where it chose an expert. An empty slot has choices of -1, which `return_sums` puts
back. One set of buffers is enough: a rank writes to an inbox again only after the second barrier,
by when its owner has read it, and to the sums only after the next layer's first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.experts.reference import Choices, Routing

_BLOCK = 2048  # columns
_POLLS_PER_SECOND = 1e6  # a guess: a poll is a round trip to the L2 cache

# Given a shape, a type and a first value: every rank's part of a buffer that all can address.
Allocate = Callable[[tuple[int, ...], torch.dtype, int], Sequence[Tensor]]


@dataclass(frozen=True, slots=True)
class Workspace:
    """One rank's. Each tuple has every rank's buffer."""

    rank: int
    count: int  # of experts, which `split_evenly` divides among the ranks
    rows: tuple[Tensor, ...]  # these three are the inbox, by slot
    experts: tuple[Tensor, ...]
    shares: tuple[Tensor, ...]
    sums: tuple[Tensor, ...]  # by the rank that computed it, and then by the owner's row
    flags: tuple[Tensor, ...]  # by rank: the barriers that it has come to
    fault: Tensor  # 1 + the rank that a barrier gave up on, or 0
    polls: int

    @classmethod
    def create(
        cls,
        allocate: Allocate,
        rank: int,
        ranks: int,
        largest: Tensor,
        routing: Routing,
        patience: float,
    ) -> "Workspace":
        """`largest` has the shape and type of the most rows that one rank sends."""
        slots, width = ranks * len(largest), largest.shape[1]
        forms = (
            ((slots, width), largest.dtype, 0),
            ((slots, routing.per_token), torch.int32, -1),
            ((slots, routing.per_token), torch.float32, 0),
            ((slots, width), largest.dtype, 0),
            ((ranks,), torch.int64, 0),
        )
        rows, experts, shares, sums, flags = (tuple(allocate(*form)) for form in forms)
        fault = experts[rank].new_zeros(1)
        polls = int(min(patience * _POLLS_PER_SECOND, 2**31 - 1))
        return cls(rank, routing.count, rows, experts, shares, sums, flags, fault, polls)


@triton.jit
def _load_choices(experts, row, CHOICES: tl.constexpr):
    places = tl.arange(0, triton.next_power_of_2(CHOICES))
    return tl.load(experts + row * CHOICES + places, places < CHOICES, -1), places


@triton.jit
def _numbered_within(chosen, PEER: tl.constexpr, RANKS: tl.constexpr, COUNT: tl.constexpr):
    """The choices as that peer numbers its own experts, and -1 for the others."""
    larger: tl.constexpr = PEER < COUNT % RANKS
    local = chosen - PEER * (COUNT // RANKS) - (PEER if larger else COUNT % RANKS)
    return tl.where((local >= 0) & (local < COUNT // RANKS + (1 if larger else 0)), local, -1)


@triton.jit(do_not_specialize=["rank"])
def _send_tokens(
    x, experts, shares, their_rows, their_experts, their_shares, rank,
    COUNT: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = rank * tl.num_programs(0) + token
    chosen, places = _load_choices(experts, token, CHOICES)
    weights = tl.load(shares + token * CHOICES + places, places < CHOICES)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + token * WIDTH + columns, columns < WIDTH)
    writes_choices = (places < CHOICES) & (tl.program_id(1) == 0)
    for peer in tl.static_range(len(their_rows)):
        local = _numbered_within(chosen, peer, len(their_rows), COUNT)
        if tl.max(local) >= 0:
            tl.store(their_rows[peer] + slot * WIDTH + columns, row, columns < WIDTH)
            tl.store(their_experts[peer] + slot * CHOICES + places, local, writes_choices)
            tl.store(their_shares[peer] + slot * CHOICES + places, weights, writes_choices)


@triton.jit(do_not_specialize=["rank", "polls"])
def _barrier(flags, own_flags, fault, rank, polls):
    """The writes of earlier kernels are complete, so the release publishes them to the peers."""
    reached = tl.load(own_flags + rank) + 1
    absent = tl.load(fault)
    if absent == 0:  # a rank that has given up signals no more, so its peers give up too
        for peer in tl.static_range(len(flags)):
            tl.atomic_xchg(flags[peer] + rank, reached, sem="release", scope="sys")
        for peer in tl.static_range(len(flags)):
            seen = tl.atomic_add(own_flags + peer, 0, sem="acquire", scope="sys")
            while (seen < reached) & (polls > 0):
                seen = tl.atomic_add(own_flags + peer, 0, sem="acquire", scope="sys")
                polls -= 1
            absent = tl.where((seen < reached) & (absent == 0), peer + 1, absent)
        tl.store(fault, absent)


@triton.jit(do_not_specialize=["rank"])
def _return_sums(
    mixed, experts, their_sums, rank,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, owner, rows = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(0)
    slot = owner * rows + token
    chosen, places = _load_choices(experts, slot, CHOICES)
    if tl.max(chosen) >= 0:
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            row = tl.load(mixed + slot * WIDTH + columns, columns < WIDTH)
            at = (rank * rows + token) * WIDTH + columns
            for peer in tl.static_range(len(their_sums)):
                tl.store(their_sums[peer] + at, row, (columns < WIDTH) & (owner == peer))
    tl.debug_barrier()  # each warp reads the choices for itself, and all must have by now
    tl.store(experts + slot * CHOICES + places, -1, places < CHOICES)


@triton.jit
def _add_sums(
    sums, experts, out,
    RANKS: tl.constexpr, COUNT: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    chosen, _ = _load_choices(experts, token, CHOICES)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for peer in tl.static_range(RANKS):
        went = tl.max(_numbered_within(chosen, peer, RANKS, COUNT)) >= 0
        at = (peer * tl.num_programs(0) + token) * WIDTH + columns
        total += tl.load(sums + at, (columns < WIDTH) & went, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def send_tokens(x: Tensor, choices: Choices, space: Workspace) -> tuple[Tensor, Choices]:
    """Returns this rank's inbox, which is complete after the next `barrier`."""
    (tokens, width), rank = x.shape, space.rank
    slots = tokens * len(space.rows)
    assert slots <= len(space.rows[rank]) and all(each.is_contiguous() for each in (x, *choices))
    _send_tokens[(tokens, triton.cdiv(width, _BLOCK))](
        x, *choices, space.rows, space.experts, space.shares, rank, space.count,
        choices.experts.shape[1], width, _BLOCK,
    )  # fmt: skip
    inbox = Choices(space.experts[rank][:slots], space.shares[rank][:slots])
    return space.rows[rank][:slots], inbox


def barrier(space: Workspace) -> None:
    own = space.flags[space.rank]
    _barrier[(1,)](space.flags, own, space.fault, space.rank, space.polls, num_warps=1)


def return_sums(mixed: Tensor, space: Workspace) -> None:
    """`mixed` has a row for each slot of the inbox. This empties the inbox."""
    ranks, experts = len(space.sums), space.experts[space.rank]
    _return_sums[(len(mixed) // ranks, ranks)](
        mixed, experts, space.sums, space.rank, experts.shape[1], mixed.shape[1], _BLOCK
    )


def add_sums(experts: Tensor, space: Workspace) -> Tensor:
    """For each of the rows that were sent with these choices, what came back, in rank order."""
    (tokens, per_token), sums = experts.shape, space.sums[space.rank]
    out = sums.new_empty(tokens, sums.shape[1])
    _add_sums[(tokens, triton.cdiv(out.shape[1], _BLOCK))](
        sums, experts, out, len(space.sums), space.count, per_token, out.shape[1], _BLOCK
    )
    return out

"""One-shot and two-shot all-reduce over peer-mapped memory, fused with `add_norm`.

Its reference is a sum in rank order, followed by `norm.add_norm`.

A program owns a *lane*: in every rank's inbox, a row for each sender and one for a finished sum. An
empty row holds -0.0, which no sender writes, so data is its own flag and needs no fence. The reader
empties a row once it has it. Each lane has two sets of rows and takes them in turn: a peer cannot
come back to a set before it has had this rank's next token, which is sent after the emptying.
Turns are counted on the device, so graphs can replay in any order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.norm.reference import Norm, Normed
from aserve.kernels.norm.triton import empty_normed, store_normed

_POLLS_PER_SECOND = 2e6  # about; a poll is a round trip to the L2 cache and a block-wide vote


@dataclass(frozen=True, slots=True)
class Workspace:
    """One rank's. No rank may use its own before every rank has made theirs."""

    rank: int
    inboxes: tuple[Tensor, ...]  # every rank's, each of `inbox_shape`
    lanes: Tensor  # a lane's turn, and 1 + the rank that it gave up on, or 0
    polls: int

    @staticmethod
    def inbox_shape(ranks: int, processors: int, width: int) -> tuple[int, ...]:
        """All lanes must be on the GPU at once, which up to 16 warps to a processor are."""
        block = _block(width)
        return processors * max(4096 // block, 1), 2, ranks + 1, block

    @classmethod
    def create(cls, rank: int, inboxes: list[Tensor], patience: float) -> "Workspace":
        own = inboxes[rank].fill_(-0.0)
        lanes = own.new_zeros(len(own), 2, dtype=torch.int32)
        return cls(rank, tuple(inboxes), lanes, int(min(patience * _POLLS_PER_SECOND, 2**31 - 1)))


def _block(width: int) -> int:
    """At least a vector for each thread, or threads that hold one element could see it differ."""
    return max(int(triton.next_power_of_2(width)), 256)


@triton.jit
def _bits(value):
    return value.to(tl.int32 if value.dtype == tl.float32 else tl.int16, bitcast=True)


@triton.jit
def _negative_zeros(like):
    sign: tl.constexpr = -(2 ** (like.dtype.primitive_bitwidth - 1))
    return tl.full(like.shape, sign, _bits(like).dtype).to(like.dtype, bitcast=True)


@triton.jit
def _sendable(value):
    return tl.where(_bits(value) == _bits(_negative_zeros(value)), tl.zeros_like(value), value)


@triton.jit
def _send(inboxes, at, value, receivers):
    """To each rank whose bit is set in `receivers`."""
    for peer in tl.static_range(len(inboxes)):
        tl.store(inboxes[peer] + at, value, (receivers >> peer) & 1 != 0)


@triton.jit
def _collect(rows, own, rank, polls, ROWS: tl.constexpr):
    """The sum of consecutive rows, and 1 + the index of one that never came, or 0.

    `own` stands in for the row `rank`, if there is one.
    """
    block: tl.constexpr = rows.shape[0]
    empty: tl.constexpr = -(2 ** (own.dtype.primitive_bitwidth - 1))
    total = tl.zeros((block,), tl.float32)
    absent = 1
    while (absent > 0) & (polls > 0):
        total = tl.zeros((block,), tl.float32)
        missing = tl.zeros((block // 8,), tl.int32)
        for row in tl.static_range(ROWS):
            value = tl.load(rows + row * block, row != rank, own, volatile=True)
            # -0.0 is the lowest integer, so one comparison serves all of a thread's numbers.
            lowest = tl.min(_bits(value).reshape(block // 8, 8), 1)
            missing = tl.where(lowest == empty, row + 1, missing)
            total += value.to(tl.float32)
        absent = tl.max(missing)
        polls -= 1
    for row in tl.static_range(ROWS):
        tl.store(rows + row * block, _negative_zeros(own), row != rank)
    return total.to(own.dtype), absent


@triton.jit(do_not_specialize=["rank", "tokens", "polls"])
def _all_reduce(
    x, residual, weight, eps, total, plain, fp8, scales, inboxes, inbox, lanes, rank, tokens, polls,
    TWO_SHOT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    ranks: tl.constexpr = len(inboxes)
    lane = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    turn, fault = tl.load(lanes + 2 * lane), tl.load(lanes + 2 * lane + 1)
    for token in tl.range(lane, tokens, tl.num_programs(0), num_stages=1):
        at = token.to(tl.int64) * WIDTH + columns
        value = _sendable(tl.load(x + at, inside, 0.0))
        if weight is not None:
            gain = tl.load(weight + columns, inside, 0.0)
            earlier = tl.load(residual + at, inside, 0.0)
        if token != lane:  # the emptying must land first; between launches it has
            tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)
            tl.debug_barrier()
        rows = (2 * lane + turn) * (ranks + 1) * BLOCK + columns
        # A lane that has given up neither waits nor sends again, so its peers give up too.
        patience = tl.where(fault == 0, polls, 1)
        owner = token % ranks if TWO_SHOT else rank  # who adds this token up
        others = tl.where(fault == 0, ~(1 << rank), 0)
        _send(inboxes, rows + rank * BLOCK, value, (1 << owner) & others if TWO_SHOT else others)
        if owner == rank:
            value, absent = _collect(inbox + rows, value, rank, patience, ranks)
            if TWO_SHOT:
                value = _sendable(value)
                _send(inboxes, rows + ranks * BLOCK, value, tl.where(absent == 0, others, 0))
        else:
            value, absent = _collect(inbox + rows + ranks * BLOCK, value, -1, patience, 1)
            absent *= owner + 1
        fault = tl.where(fault == 0, absent, fault)
        turn ^= 1
        if weight is not None:
            value = (value.to(tl.float32) + earlier.to(tl.float32)).to(value.dtype)
            store_normed(value, gain, eps, token.to(tl.int64), plain, fp8, scales, WIDTH)
        tl.store(total + at, value, inside)
    tl.store(lanes + 2 * lane, turn)
    tl.store(lanes + 2 * lane + 1, fault)


def all_reduce(
    x: Tensor, residual: Tensor | None, norm: Norm | None, space: Workspace, *, two_shot: bool
) -> Normed:
    """Without a norm and its residual, the result's `total` is the plain sum."""
    tokens, width = x.shape
    block, own = _block(width), space.inboxes[space.rank]
    assert own.shape[-1] == block and own.dtype == x.dtype and x.is_contiguous()
    total = torch.empty_like(x)
    out = Normed(total) if norm is None else empty_normed(total, norm)
    _all_reduce[(min(tokens, len(own)),)](
        x, residual, *(norm or (None, 0.0))[:2], *out, space.inboxes, own, space.lanes, space.rank,
        tokens, space.polls, two_shot, width, block, num_warps=min(block // 256, 16),
    )  # fmt: skip
    return out

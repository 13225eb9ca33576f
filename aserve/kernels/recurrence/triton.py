"""A fused update for decodes, and a chunked scan for prefills. A program keeps part of one head's
state in registers, so each state is read and written once a step.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.batch import CHUNK_TOKENS, StateCache, StateMetadata
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.recurrence.reference import Recurrence

_VALUE_BLOCK = 32
_UPDATED_VALUES = 16  # by a program of one warp, whose sums need no shared memory
# Idle programs cost time. In a step with prefills, these many take pieces side by side, and loop.
_DECODES_AT_ONCE, _PREFILLS_AT_ONCE = 32, 4


class _Sizes(NamedTuple):
    heads: int
    groups: int
    value_size: int
    key_size: int
    width: int  # of a token's inputs
    page: int


@triton.jit
def _columns(head, SIZES: tl.constexpr):
    """Where a head's values, keys, queries and gate begin among a token's inputs."""
    values: tl.constexpr = SIZES.heads * SIZES.value_size
    keys: tl.constexpr = SIZES.groups * SIZES.key_size
    key = values + head // (SIZES.heads // SIZES.groups) * SIZES.key_size
    return head * SIZES.value_size, key, key + keys, values + 2 * keys + head


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _update(
    mixed, drafts, states, out, rule, lists, state_stride, draft_stride, row_stride,
    SIZES: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rates, biases, skips = rule
    positions, counts, pieces, absorbed_by_piece, snapshots = lists
    blocks: tl.constexpr = (SIZES.value_size + BLOCK - 1) // BLOCK
    head = tl.program_id(0) // blocks
    lines = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    columns = tl.arange(0, triton.next_power_of_2(SIZES.key_size))
    is_value, is_key = lines < SIZES.value_size, columns < SIZES.key_size
    inside = is_value[:, None] & is_key[None, :]
    states += (head * SIZES.value_size + lines[:, None]) * SIZES.key_size + columns[None, :]
    values_at, keys_at, queries_at, gate_at = _columns(head, SIZES)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    await_previous(PDL)
    for index in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        token = tl.load(pieces + 4 * index).to(tl.int64)
        row = tl.load(pieces + 4 * index + 1).to(tl.int64)
        start, absorbed = tl.load(positions + token), tl.load(absorbed_by_piece + index)
        state = tl.load(states + row * state_stride, inside & (absorbed > 0), 0.0)
        for position in range(tl.minimum(absorbed, start), start + tl.load(pieces + 4 * index + 2)):
            inputs = mixed + (token + position - start) * SIZES.width
            if drafts is not None and position < start:
                inputs = drafts + row * draft_stride + position % RING * SIZES.width
            value = tl.load(inputs + values_at + lines, is_value, 0.0).to(tl.float32)
            key = tl.load(inputs + keys_at + columns, is_key, 0.0).to(tl.float32)[None, :]
            query = tl.load(inputs + queries_at + columns, is_key, 0.0).to(tl.float32)[None, :]
            fresh = position >= absorbed  # a repeated token only reads the state
            step = tl.where(fresh, _softplus(tl.load(inputs + gate_at).to(tl.float32) + bias), 0.0)
            state *= tl.exp(-rate * step)
            if skips is None:
                beta = tl.sigmoid(tl.load(inputs + gate_at + SIZES.heads).to(tl.float32))
                update = tl.where(fresh, beta, 0.0) * (value - tl.sum(state * key, 1))
            else:
                update = step * value
            state += update[:, None] * key
            if (position <= start) & ((position + 1) % SIZES.page == 0):
                slot = tl.load(snapshots + row * row_stride + position // SIZES.page).to(tl.int64)
                tl.store(states + slot * state_stride, state, inside & (slot > 0))
            if position == start:
                tl.store(states + row * state_stride, state, inside)
            result = tl.sum(state * query, 1)
            if skips is None:
                result *= SIZES.key_size**-0.5
            else:
                result += tl.load(skips + head) * value
            at = (token + position - start) * (SIZES.heads * SIZES.value_size) + values_at + lines
            tl.store(out + at, result, is_value & (position >= start))


@triton.jit
def _decays(inputs, real, rate, bias):
    """For a chunk's gates: the steps, the log decay up to each token, and that between each two."""
    step = tl.where(real, _softplus(tl.load(inputs, real, 0.0).to(tl.float32) + bias), 0.0)
    fallen = -rate * tl.cumsum(step)
    order = tl.arange(0, real.shape[0])
    causal = order[:, None] >= order[None, :]
    return step, fallen, tl.where(causal, tl.exp(fallen[:, None] - fallen[None, :]), 0.0)


@triton.jit
def _invert_overlaps(
    mixed, inverses, rule, counts, chunks, SIZES: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """DeltaNet's triangular system for each chunk. It needs no state, so all are solved at once."""
    rates, biases, _ = rule
    head = tl.program_id(0)
    _, keys_at, _, gate_at = _columns(head, SIZES)
    rate, bias, order = tl.load(rates + head), tl.load(biases + head), tl.arange(0, CHUNK)
    columns = tl.arange(0, max(triton.next_power_of_2(SIZES.key_size), 16))
    later, earlier = order[:, None], order[None, :]
    for index in range(tl.program_id(1), tl.load(counts + 2), tl.num_programs(1)):
        tokens = tl.load(chunks + 2 * index).to(tl.int64) + order
        real, inputs = order < tl.load(chunks + 2 * index + 1), mixed + tokens * SIZES.width
        between = _decays(inputs + gate_at, real, rate, bias)[2]
        beta = tl.sigmoid(tl.load(inputs + gate_at + SIZES.heads, real, 0.0).to(tl.float32))
        inside = real[:, None] & (columns < SIZES.key_size)
        keys = tl.load(inputs[:, None] + keys_at + columns, inside, 0.0)
        overlaps = beta[:, None] * between * tl.dot(keys, keys.T, input_precision="ieee")
        # The inverses of diagonal blocks, doubling in size. A power series would lose precision.
        inverse = tl.where(later == earlier, 1.0, tl.where(later ^ earlier == 1, -overlaps, 0.0))
        tl.static_assert(CHUNK == 1 << 6)
        for level in tl.static_range(1, 6):
            joining = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
            half = tl.dot(joining, inverse, input_precision=PRECISION)
            inverse -= tl.dot(inverse, half, input_precision=PRECISION)
        at = (tokens[:, None] * SIZES.heads + head) * CHUNK + earlier
        tl.store(inverses + at, inverse * beta[None, :], real[:, None])


@triton.jit
def _scan(
    mixed, inverses, states, out, rule, lists, state_stride, row_stride,
    SIZES: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rates, biases, skips = rule
    positions, counts, pieces, _, snapshots = lists
    narrow: tl.constexpr = mixed.dtype.element_ty
    blocks: tl.constexpr = (SIZES.value_size + BLOCK - 1) // BLOCK
    head, order = tl.program_id(0) // blocks, tl.arange(0, CHUNK)
    lines = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    columns = tl.arange(0, max(triton.next_power_of_2(SIZES.key_size), 16))
    is_value, is_key = lines[None, :] < SIZES.value_size, columns < SIZES.key_size
    inside = is_key[:, None] & is_value  # the state is held transposed: [keys, values]
    states += (head * SIZES.value_size + lines[None, :]) * SIZES.key_size + columns[:, None]
    values_at, keys_at, queries_at, gate_at = _columns(head, SIZES)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    for index in range(tl.load(counts) + tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        token = tl.load(pieces + 4 * index).to(tl.int64)
        row = tl.load(pieces + 4 * index + 1).to(tl.int64)
        start = tl.load(positions + token)
        end = start + tl.load(pieces + 4 * index + 2)
        state = tl.load(states + row * state_stride, inside & (start > 0), 0.0)
        for chunk in range(start // CHUNK, tl.cdiv(end, CHUNK)):
            begin, stop = tl.maximum(chunk * CHUNK, start), tl.minimum((chunk + 1) * CHUNK, end)
            tokens, real = token + begin - start + order, order < stop - begin
            inputs = mixed + tokens * SIZES.width
            valued, keyed = real[:, None] & is_value, real[:, None] & is_key[None, :]
            values = tl.load(inputs[:, None] + values_at + lines, valued, 0.0).to(tl.float32)
            keys = tl.load(inputs[:, None] + keys_at + columns, keyed, 0.0)
            queries = tl.load(inputs[:, None] + queries_at + columns, keyed, 0.0)
            step, fallen, between = _decays(inputs + gate_at, real, rate, bias)
            before, kept = state.to(narrow), tl.exp(fallen)[:, None]
            if skips is None:
                wanted = values - kept * tl.dot(keys, before, input_precision="ieee")
                at = (tokens[:, None] * SIZES.heads + head) * CHUNK + order
                inverse = tl.load(inverses + at, real[:, None], 0.0)
                updates = tl.dot(inverse, wanted.to(narrow), input_precision="ieee")
            else:
                updates = step[:, None] * values
            scores = between * tl.dot(queries, keys.T, input_precision="ieee")
            result = kept * tl.dot(queries, before, input_precision="ieee")
            result = tl.dot(scores.to(narrow), updates.to(narrow), result, input_precision="ieee")
            if skips is None:
                result *= SIZES.key_size**-0.5
            else:
                result += tl.load(skips + head) * values
            places = tokens[:, None] * (SIZES.heads * SIZES.value_size) + values_at + lines
            tl.store(out + places, result, valued)
            whole = tl.min(fallen)
            updates = (updates * tl.exp(whole - fallen)[:, None]).to(narrow)
            state = tl.dot(keys.T, updates, state * tl.exp(whole), input_precision="ieee")
            if stop % SIZES.page == 0:
                slot = tl.load(snapshots + row * row_stride + begin // SIZES.page).to(tl.int64)
                tl.store(states + slot * state_stride, state, inside & (slot > 0))
        tl.store(states + row * state_stride, state, inside)


def recur(mixed: Tensor, rule: Recurrence, cache: StateCache, metadata: StateMetadata) -> Tensor:
    states, drafts, (tokens, width) = cache.states, cache.drafts, mixed.shape
    _, heads, value_size, key_size = states.shape
    sizes = _Sizes(heads, rule.groups, value_size, key_size, width, metadata.page_size)
    out = mixed.new_empty(tokens, heads * value_size)
    counts, pieces, snapshots = metadata.counts, metadata.pieces, metadata.snapshots
    lists = metadata.positions, counts, pieces, metadata.absorbed, snapshots
    at_once = min(len(pieces), _DECODES_AT_ONCE) if len(metadata.chunks) else len(pieces)
    _update[(heads * triton.cdiv(value_size, _UPDATED_VALUES), at_once)](
        mixed, drafts, states, out, rule[1:], lists, states.stride(0),
        0 if drafts is None else drafts.stride(0), snapshots.stride(0), sizes,
        cache.inputs.shape[1], _UPDATED_VALUES, num_warps=1, **dependent_launch(mixed),
    )  # fmt: skip
    if not len(metadata.chunks):
        return out
    assert metadata.page_size % CHUNK_TOKENS == 0
    inverses, exact = None, mixed.dtype == torch.float32
    if rule.skip is None:
        inverses = mixed.new_empty(tokens, heads, CHUNK_TOKENS)
        _invert_overlaps[(heads, tokens // CHUNK_TOKENS + 2)](
            mixed, inverses, rule[1:], counts, metadata.chunks, sizes, CHUNK_TOKENS,
            "tf32x3" if exact else "tf32", num_stages=1,
        )  # fmt: skip
    _scan[(heads * triton.cdiv(value_size, _VALUE_BLOCK), _PREFILLS_AT_ONCE)](
        mixed, inverses, states, out, rule[1:], lists, states.stride(0), snapshots.stride(0), sizes,
        CHUNK_TOKENS, _VALUE_BLOCK, num_stages=1 if exact else 2,
    )  # fmt: skip
    return out

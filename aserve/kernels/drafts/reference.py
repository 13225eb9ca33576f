"""Accept the drafts that equal their samples, and propose the next ones from the request's text.

Sampling noise depends only on seed and position, so a draft that equals its sample is the token
that would have come without speculation, and any other draft is simply dropped.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aserve.core.capacity import LONGEST_DRAFT
from aserve.kernels.norm.reference import rms_norm
from aserve.kernels.sampling.reference import COUNTED, FLAGS, REPLIED, TRACKED, SamplingState
from aserve.kernels.step_layout.reference import RowTables

NGRAM, LONGEST_MATCH = 4, 64  # tokens that must match, and the most that are compared
# The columns of the n-gram proposer's state for a row. It starts as zeros.
EXTRA_MATCH, LAST_ACCEPTED, LAST_PROPOSED = range(3)
NGRAM_STATE = 3


class Samples(NamedTuple):
    """By sample. A piece with k drafts has k + 1 samples in a row, one after each of its tokens."""

    tokens: Tensor  # the index in the step of the token that it follows
    rows: Tensor
    positions: Tensor
    drafts: Tensor  # k for a piece's first sample; -1 for its others, and for padding


class RoundLayout(NamedTuple):
    """Where a drafter's passes read and write. Offsets count from each request's newest token."""

    states: Tensor  # by request: the drafter's, for the token before the newest
    tokens: Tensor  # [offsets, requests, (row, offset)], as a step lists them. It has any strides
    samples: Tensor  # [(rows, positions), offsets, requests]: of the tokens after those
    lasts: Tensor  # [(rows, positions), requests * offsets]: of each request's last token, repeated


def accept_drafts(
    samples: Samples, ids: Tensor, picks: Tensor, tables: RowTables, state: SamplingState
) -> None:
    """Advance each row's length and history, and write to `picks[2]` how many drafts were right.

    `picks[:2]` are the sampler's tokens and logprobs. A piece ends before its first void sample, so
    one that begins with a void sample advances nothing.
    """
    tokens, void = picks[0].tolist(), picks[1].view(torch.float32).isnan().tolist()
    flags = state.settings[samples.rows, FLAGS].tolist()
    for first, (token, row, position, drafts) in enumerate(torch.stack(samples, 1).tolist()):
        if drafts < 0:
            continue
        yielded = 0
        while yielded <= drafts and not void[first + yielded]:
            if yielded and tokens[first + yielded - 1] != ids[token + yielded]:
                break
            yielded += 1
        picks[2, first] = max(yielded - 1, 0)
        tables.lengths[row] = position + yielded - 1
        if flags[first] & TRACKED:
            state.settings[row, COUNTED] = position + yielded
            for kept in tokens[first : first + yielded]:
                state.history[row, kept] += REPLIED


def propose_ngrams(
    samples: Samples, accepted: Tensor, tables: RowTables, state: Tensor, out: Tensor
) -> None:
    """Draft what followed the last earlier occurrence of each row's final tokens.

    The drafts go into the token table after the row's last token, and into `out`, whose row for a
    piece's first sample is how many are worth verifying and then the drafts themselves.
    """
    for first, (_, row, _, drafts) in enumerate(torch.stack(samples, 1).tolist()):
        if drafts < 0:
            continue
        extra, last_accepted, last_proposed = state[row].tolist()
        if drafts and last_proposed:
            # Each rejection asks for a longer match next time, so chance matches cost little.
            last_accepted = int(accepted[first])
            extra = 0 if last_accepted > 1 else extra + 2
        known = tables.tokens[row, : int(tables.lengths[row]) + 1].cpu().numpy()
        source, matched = _last_match(known)
        count = 0
        if source:
            # A short distance to the match means a loop, which goes on repeating.
            copied = source + np.arange(LONGEST_DRAFT) % (len(known) - source)
            out[first, 1:] = proposal = torch.from_numpy(known[copied]).to(out.device)
            room = tables.tokens[row, len(known) :][:LONGEST_DRAFT]
            room[:] = proposal[: len(room)]
            if matched >= NGRAM + extra:
                # Longer matches get more drafts, and so does a row whose last ones were accepted.
                count = min(2 * matched - NGRAM + last_accepted, LONGEST_DRAFT)
        out[first, 0] = count
        state[row] = state.new_tensor([extra, last_accepted, count])


def _last_match(known: np.ndarray) -> tuple[int, int]:
    """Where the token after the match is, or 0 for none, and how long the match is."""
    if len(known) <= NGRAM:
        return 0, 0
    windows = np.lib.stride_tricks.sliding_window_view(known[:-1], NGRAM)
    if not len(found := np.flatnonzero((windows == known[-NGRAM:]).all(1))):
        return 0, 0
    source, matched = int(found[-1]) + NGRAM, NGRAM
    while (
        matched < min(source, LONGEST_MATCH) and known[source - 1 - matched] == known[-1 - matched]
    ):
        matched += 1
    return source, matched


def begin_round(
    requests: Tensor, accepted: Tensor, lengths: Tensor, states: Tensor, out: RoundLayout
) -> None:
    """A request is its row, its limit and its piece's first sample. `states` are by sample.

    Positions from the limit on go to position 0 of the last row, which is the spare one.
    """
    rows, limits, samples = requests.unbind(1)
    out.states[:] = states[samples + accepted[samples] * (limits > 0)]
    reach, count = out.tokens.shape[:2]
    offsets = torch.arange(reach + 1, device=rows.device)[:, None]
    fits = lengths[rows] + offsets < limits
    own, positions = rows.where(fits, len(lengths) - 1), (lengths[rows] + offsets) * fits
    out.tokens[:] = torch.stack([own, offsets * fits], dim=2)[:-1]
    out.samples[..., :count] = torch.stack([own, positions])[:, 1:]
    lasts = torch.stack([own[0], positions[:-1].amax(0)])
    out.lasts[:, : count * reach] = lasts.repeat_interleave(reach, dim=1)


def join_norms(
    left: Tensor, right: Tensor, left_gain: Tensor, right_gain: Tensor, eps: float
) -> Tensor:
    return torch.cat([rms_norm(left, left_gain, eps), rms_norm(right, right_gain, eps)], dim=1)


def add_markov_bias(logits: Tensor, ids: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """DSpark's bias from the previous token. `table` and `weight` are [vocabulary, rank]."""
    return torch.addmm(logits, table[ids], weight.T)

"""Choose each row's next token: penalties, temperature, top-k, top-p, min-p, then Gumbel-max."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# The columns of a row's settings. Those from TEMPERATURE on hold the bits of a float32.
FLAGS, SEED_LOW, SEED_HIGH, TOP_K, STOPS_FROM, COUNTED = range(6)
TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION = range(6, 12)
SETTINGS = 12
# The bits of FLAGS: which of the slower paths the row needs.
TRACKED, BIASED, MASKED, FILTERED = 1, 2, 4, 8
# An entry of `history` is these two bits plus REPLIED for each time the reply has the token.
PROMPTED, STOPS, REPLIED = 1, 2, 4
LARGEST_SCORE = 1e30
_NUMBERS_AT_ONCE = 1 << 16  # logits; few enough to stay in the processor's cache
# Odd multipliers with well-mixed bits, from MurmurHash3 and the golden ratio.
MIX_A, MIX_B, MIX_C = 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1


@dataclass(slots=True)
class SamplingState:
    """By row, except for `allowed`. `history`, `bias` and `allowed` each apply only under a flag.

    `history` counts a row's first COUNTED tokens, which are final: `accept_drafts` adds to it. Any
    tokens from there up to a sample's position are drafts, which that sample counts for itself.
    """

    tokens: Tensor
    settings: Tensor  # it has the same stride between rows as `tokens`
    history: Tensor  # [rows, vocabulary]
    bias: Tensor
    allowed: Tensor  # by sample: a bit a token, in words of 32
    vocabulary: int  # the ids that may be sampled; logits can have more


def choose(scores: Tensor, temperatures: Tensor, *keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best score after temperature and noise, and its token. It changes `scores`."""
    if (warm := temperatures[:, 0] > 0).any():
        noise = _gumbel(*(each[warm].cpu() for each in keys), count=scores.shape[1])
        scores[warm] = scores[warm] / temperatures[warm] + noise.to(scores.device)
    return scores.max(1)


def sample(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    state: SamplingState,
    picks: Tensor,
    columns: Tensor | None = None,
    choose: Callable[..., tuple[Tensor, Tensor]] = choose,
    numbers_at_once: int = _NUMBERS_AT_ONCE,
) -> None:
    """Write the token of each position to `state.tokens` and to `picks[0]`.

    `picks[1]` gets the bits of its raw logprob, which is NaN where no token could be chosen.
    For logits of only some tokens, `columns` says where each token's is, or -1 if it has none.
    """
    if columns is not None:
        logits = spread(logits, columns)
    at_once = max(numbers_at_once // logits.shape[1], 1)
    for first in range(0, len(logits), at_once):
        part = slice(first, min(first + at_once, len(logits)))
        raw, masks = logits[part].float(), state.allowed[part]
        _sample_rows(raw, rows[part], positions[part], masks, state, picks[:, part], choose)
    state.tokens[rows, positions] = picks[0, : len(logits)]  # last, since it overwrites drafts


def spread(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.index_select(1, columns.clamp(min=0)).masked_fill_(columns < 0, -torch.inf)


def _sample_rows(
    raw: Tensor,
    rows: Tensor,
    positions: Tensor,
    masks: Tensor,
    state: SamplingState,
    picks: Tensor,
    choose: Callable[..., tuple[Tensor, Tensor]],
) -> None:
    whole = state.settings[rows]
    real = whole[:, TEMPERATURE:].view(torch.float32)
    temperatures, scores = real[:, :1], raw[:, : state.vocabulary].clone()
    for index in whole[:, FLAGS].nonzero().flatten().tolist():
        settings = whole[index, :TEMPERATURE].tolist() + real[index].tolist()
        scores[index] = _adjust(
            scores[index], int(rows[index]), int(positions[index]), masks[index], settings, state
        )
        if settings[FLAGS] & FILTERED:
            heated = scores[index] / temperatures[index]
            scores[index].masked_fill_(heated < _cutoff(heated, settings), -torch.inf)
    best, tokens = choose(scores, temperatures, whole[:, SEED_LOW], whole[:, SEED_HIGH], positions)
    logprobs = raw.gather(1, tokens[:, None])[:, 0] - raw.logsumexp(1)
    picks[0] = tokens.int()
    picks[1] = torch.where(best > -torch.inf, logprobs, torch.nan).view(torch.int32)


def _adjust(
    scores: Tensor,
    row: int,
    position: int,
    mask: Tensor,
    settings: list[float],
    state: SamplingState,
) -> Tensor:
    flags = int(settings[FLAGS])
    if flags & BIASED:
        scores = scores + state.bias[row]
    if flags & TRACKED:
        history = state.history[row]
        if len(drafts := state.tokens[row, int(settings[COUNTED]) : position]):
            history = history + REPLIED * drafts.bincount(minlength=len(history))[: len(history)]
        replied = history // REPLIED
        lowered = torch.where(
            scores > 0, scores / settings[REPETITION], scores * settings[REPETITION]
        )
        scores = torch.where((history & ~STOPS) != 0, lowered, scores)
        scores = scores - replied * settings[FREQUENCY] - (replied > 0) * settings[PRESENCE]
        scores = scores.clamp(-LARGEST_SCORE, LARGEST_SCORE)
        if position < settings[STOPS_FROM]:
            scores = scores.masked_fill((history & STOPS) != 0, -torch.inf)
    if flags & MASKED:
        bits = mask[:, None] >> torch.arange(32, device=scores.device)
        scores = scores.masked_fill((bits.flatten()[: len(scores)] & 1) == 0, -torch.inf)
    return scores


def _cutoff(scores: Tensor, settings: list[float]) -> Tensor:
    """The lowest score that the filters keep. Tokens that tie are kept or dropped together."""
    ranked = scores.topk(int(settings[TOP_K]) or len(scores)).values
    cutoff = ranked[-1]
    if settings[TOP_P] < 1:
        kept = scores[scores >= cutoff] if settings[TOP_K] else scores
        mass = (ranked - kept.logsumexp(0)).exp().cumsum(0)
        cutoff = ranked[min(int((mass < settings[TOP_P]).sum()), len(ranked) - 1)]
    return torch.maximum(cutoff, ranked[0] + torch.tensor(settings[MIN_P]).log())


def _mix(word: np.ndarray, key: np.ndarray | int) -> np.ndarray:
    word = word * np.uint32(MIX_C)
    word = (word ^ (word >> 16) ^ key) * np.uint32(MIX_A)
    word = (word ^ (word >> 13)) * np.uint32(MIX_B)
    mixed: np.ndarray = word ^ (word >> 16)
    return mixed


def noise_keys(*keys: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Two words for each row, from the two halves of its seed and its position."""
    low, high, place = (key.int().numpy().view(np.uint32)[:, None] for key in keys)
    first = _mix(_mix(low + np.uint32(MIX_A), high), place)
    return first, _mix(_mix(high + np.uint32(MIX_B), place), low)


def _gumbel(*keys: Tensor, count: int) -> Tensor:
    """Noise as a function of seed, position and token, so that any rank can replay a request."""
    first, second = noise_keys(*keys)
    words = _mix(np.arange(count, dtype=np.uint32) + first, second)
    # Small fractions give the large noise, since that is where floats are finest.
    fractions = torch.from_numpy(words.astype(np.float32)).add_(0.5).mul_(2.0**-32)
    return fractions.clamp_(max=1 - 2.0**-24).neg_().log1p_().neg_().log_().neg_()

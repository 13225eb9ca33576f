"""Logprobs beyond the sampled token's own. Few requests ask, so these run outside the graphs."""

import torch
from torch import Tensor

from aserve.layers.vocabulary import Head
from aserve.runner.device import download
from aserve.runner.pending import Ranking, ScoredPiece

SCORED_AT_ONCE = 128  # positions; each takes several floats for every token of the vocabulary


def rank_tokens(logits: Tensor, count: int, vocabulary: int) -> Ranking:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return Ranking(*map(download, logprobs[:, :vocabulary].topk(min(count, vocabulary))))


def score_prompt(
    head: Head, hidden: Tensor, successors: Tensor, start: int, count: int, vocabulary: int
) -> ScoredPiece:
    """The logprob of each successor given its hidden state, with `count` alternatives."""
    parts = []
    for states, targets in zip(
        hidden.split(SCORED_AT_ONCE), successors.split(SCORED_AT_ONCE), strict=True
    ):
        logprobs = head(states).log_softmax(-1, dtype=torch.float32)
        own = logprobs.gather(1, targets[:, None].long()).squeeze(1)
        parts.append((own, *logprobs[:, :vocabulary].topk(min(count, vocabulary))))
    own, *best = (download(torch.cat(column)) for column in zip(*parts, strict=True))
    return ScoredPiece(start, own, Ranking(*best))

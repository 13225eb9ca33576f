"""Choose each token's experts, by their scores or by a table of token ids."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.kernels.experts.reference import Choices, Routing


def route(logits: Tensor, bias: Tensor | None, rule: Routing, always: int) -> Choices:
    """Every token also takes, in full, the `always` experts that follow the routed ones."""
    scores = _score(logits, rule)
    merits = scores if bias is None else scores + bias
    if rule.groups_per_token < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        worth = grouped.topk(2 if rule.scoring == "sigmoid" else 1).values.sum(-1)
        best = worth.topk(rule.groups_per_token).indices
        shut = torch.full_like(worth, -torch.inf).scatter(1, best, 0.0)
        merits = (grouped + shut[..., None]).flatten(1)
    experts = merits.topk(rule.per_token).indices
    return _weigh(experts, scores.gather(1, experts), rule, always)


def route_by_id(logits: Tensor, ids: Tensor, table: Tensor, rule: Routing, always: int) -> Choices:
    """An expert that a row of the table repeats is chosen once, with the weight of all repeats."""
    experts = table[ids].long()
    same = experts[:, :, None] == experts[:, None, :]
    repeated = same.tril(-1).any(-1)
    shares = _score(logits, rule).gather(1, experts) * same.sum(-1) * ~repeated
    return _weigh(experts.masked_fill(repeated, -1), shares, rule, always)


def _score(logits: Tensor, rule: Routing) -> Tensor:
    logits = logits.float().nan_to_num()
    if rule.scoring == "sqrtsoftplus":
        return F.softplus(logits).sqrt()
    return logits.sigmoid() if rule.scoring == "sigmoid" else logits.softmax(-1)


def _weigh(experts: Tensor, shares: Tensor, rule: Routing, always: int) -> Choices:
    if rule.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    extra = torch.arange(rule.count, rule.count + always, device=experts.device)
    experts = torch.cat([experts, extra.expand(len(experts), -1)], dim=1)
    return Choices(experts.int(), F.pad(shares * rule.scale, (0, always), value=1.0))

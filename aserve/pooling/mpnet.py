"""MPNet: RoBERTa without token types, and with a learned bias for each distance between tokens."""

import math

import torch
from torch import Tensor

from aserve.core.rope_config import Size
from aserve.pooling.base import Weights
from aserve.pooling.bert import AttentionNames, BertConfig, Roberta

# transformers fixes these, whatever the config says.
_BUCKETS_EACH_WAY = 16
_EXACT = 8  # nearer keys have a bucket for each distance
_FARTHEST = 128  # keys from here on share the last bucket


class MPNetConfig(BertConfig, frozen=True, kw_only=True):
    relative_attention_num_buckets: Size = 2 * _BUCKETS_EACH_WAY


class MPNet(Roberta):
    Config = MPNetConfig
    prefix = "mpnet."
    attention_names = AttentionNames(("attn.q", "attn.k", "attn.v"), "attn.o", "LayerNorm")
    has_token_types = False
    padding_id = 1

    def __init__(self, config: MPNetConfig, weights: Weights, positions: int) -> None:
        if config.relative_attention_num_buckets < 2 * _BUCKETS_EACH_WAY:
            raise ValueError(f"relative_attention_num_buckets is below {2 * _BUCKETS_EACH_WAY}")
        super().__init__(config, weights, positions)
        shape = config.relative_attention_num_buckets, config.num_attention_heads
        table = weights.tensor("encoder.relative_attention_bias.weight", *shape)
        # The GPU's attention reads whole tiles, which divide 128.
        buckets = _buckets(-(-positions // 128) * 128).to(table.device)
        self.score_bias = table.T[:, buckets].contiguous()


def _buckets(length: int) -> Tensor:
    """[queries, keys]. Past the exact ones, buckets widen geometrically with the distance."""
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    distance = ahead.abs()
    share = (distance.clamp(min=_EXACT) / _EXACT).log() / math.log(_FARTHEST / _EXACT)
    far = (_EXACT + (share * (_BUCKETS_EACH_WAY - _EXACT)).long()).clamp(max=_BUCKETS_EACH_WAY - 1)
    return distance.where(distance < _EXACT, far) + _BUCKETS_EACH_WAY * (ahead > 0)

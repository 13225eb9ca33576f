"""How much work one token makes for a tree of modules."""

from typing import NamedTuple

from aserve.layers.linear import Linear
from aserve.layers.module import Module
from aserve.layers.vocabulary import Embedding
from aserve.moe.block import MoEBlock


class TokenWork(NamedTuple):
    weights: float  # that it is multiplied by
    routed: float  # those of them that belong to its own experts, which other tokens seldom share
    linears: int

    @staticmethod
    def of(module: Module) -> "TokenWork":
        looked_up = sum(each.active_parameters() for each in module.find(Embedding))
        routed = sum(block.routed_parameters for block in module.find(MoEBlock))
        return TokenWork(
            module.active_parameters() - looked_up, routed, len([*module.find(Linear)])
        )


class DraftWork(NamedTuple):
    target: TokenWork
    drafter: TokenWork
    block: int
    most_drafts: int

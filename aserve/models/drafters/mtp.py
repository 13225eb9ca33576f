"""Multi-token prediction: layers of the target's own kind, stored in its checkpoint."""

from typing import Any

import torch
from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import UnpairedLinear
from aserve.layers.norm import ResidualNorm, RMSNorm
from aserve.models.base import Carry
from aserve.models.decoder import Decoder
from aserve.models.drafters.base import DraftVocabulary, SerialDrafter, run_layers


class Mtp(SerialDrafter):
    """norm(layers(projection([norm(embedding), norm(state)]))). The first state is the target's."""

    most_drafts = 3

    def __init__(self, target: Decoder[Any]) -> None:
        parts, hidden, norm = target.build_mtp(), target.hidden_size, target.config.norm
        self.state_width = hidden
        self._target_norm = target.final_norm
        self.vocabulary = DraftVocabulary(target.vocabulary)
        self._token_norm = RMSNorm(parts.token_norm, hidden, *norm)
        self._state_norm = RMSNorm(parts.state_norm, hidden, *norm)
        self._projection = UnpairedLinear(parts.projection, 2 * hidden, hidden, target.partition)
        self._layers = parts.layers
        self._norm = ResidualNorm(parts.output_norm, hidden, *norm)

    def catch_up(self, carry: Carry, batch: Batch, next_ids: Tensor) -> Tensor:
        return self.advance(self._target_norm(carry["hidden"]), next_ids, batch)

    def advance(self, states: Tensor, next_ids: Tensor, batch: Batch) -> Tensor:
        tokens = self._token_norm.plain(self.vocabulary.embed(next_ids))
        x = self._projection(GemmInput(torch.cat([tokens, self._state_norm.plain(states)], dim=1)))
        normed = self._norm(*run_layers(self._layers, x, batch), "plain")[0].plain
        assert normed is not None
        return normed

    def logits(self, states: Tensor) -> Tensor:
        return self.vocabulary.logits(states)

"""Multi-token prediction: layers of the target's own kind, stored in its checkpoint."""

from typing import Any

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import UnpairedLinear
from aserve.layers.norm import ResidualNorm, RMSNorm
from aserve.models.base import Carry
from aserve.models.decoder import Decoder
from aserve.models.drafters.base import DraftVocabulary, JoinedNorms, SerialDrafter, run_layers


class Mtp(SerialDrafter):
    """norm(layers(projection([norm(embedding), norm(state)]))). The first state is the target's."""

    most_drafts = 3
    reads_output = True

    def __init__(self, target: Decoder[Any]) -> None:
        parts, hidden, norm = target.build_mtp(), target.hidden_size, target.config.norm
        self.state_width = hidden
        self._target_norm = target.final_norm
        self.vocabulary = DraftVocabulary(target.vocabulary)
        self._join = JoinedNorms(
            RMSNorm(parts.token_norm, hidden, *norm), RMSNorm(parts.state_norm, hidden, *norm)
        )
        self._projection = UnpairedLinear(parts.projection, 2 * hidden, hidden, target.partition)
        self._layers = parts.layers
        self._norm = ResidualNorm(parts.output_norm, hidden, *norm)

    def catch_up(self, carry: Carry, batch: Batch, next_ids: Tensor) -> Tensor:
        return self.advance(self._target_norm(carry["hidden"]), next_ids, batch)

    def advance(self, states: Tensor, next_ids: Tensor, batch: Batch) -> Tensor:
        x = self._projection(GemmInput(self._join(self.vocabulary.embed(next_ids), states)))
        normed = self._norm(*run_layers(self._layers, x, batch), "plain")[0].plain
        assert normed is not None
        return normed

    def logits(self, states: Tensor) -> Tensor:
        return self.vocabulary.logits(states)

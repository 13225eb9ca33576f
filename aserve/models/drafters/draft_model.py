"""A smaller language model with the target's tokenizer, run a token at a time."""

import torch
from torch import Tensor

from aserve.core.placement import Mesh
from aserve.kernels.batch import Batch
from aserve.layers.loader import Loader
from aserve.layers.recurrent import RecurrentMixer
from aserve.models.base import Carry, Model
from aserve.models.drafters.base import Drafter, DraftRound


class DraftModel(Drafter):
    most_drafts = 5

    def __init__(self, model: Model, vocabulary: int) -> None:
        if any(model.find(RecurrentMixer)):
            raise ValueError("a draft model with recurrent layers is not supported")
        model.keep_stage(Mesh().place(0), range(len(model.layers)))
        self.model, self._vocabulary = model, vocabulary

    def declared_name(self, stored: str) -> str:
        return self.model.declared_name(stored)

    def load(self, loader: Loader) -> None:
        self.model.load_stage(loader, lambda done: None)

    def catch_up(self, carry: Carry, batch: Batch, next_ids: Tensor) -> None:
        self._forward(batch)

    def draft(self, drafting: DraftRound) -> None:
        for offset in range(drafting.count):
            drafting.sample(self.model.logits(self._forward(drafting.batch(offset))), offset + 1)

    def _forward(self, batch: Batch) -> Tensor:
        # Vocabularies are padded differently, and a prompt may name one of the target's extra ids.
        ids = batch.ids.clamp(max=self._vocabulary - 1)
        carry = self.model.embed(ids)
        out = {name: torch.empty_like(tensor) for name, tensor in carry.items()}
        self.model.forward(carry, Batch(batch.groups, ids), out)
        return out["hidden"]

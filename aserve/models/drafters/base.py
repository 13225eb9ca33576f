"""What the runner needs of a drafter, and what it offers one while it drafts.

A drafter lives on the last stage. Its KV cache lies in the target's cache groups, so prefix hits,
preemption and windows need nothing of their own. It may be wrong in any way without harm: a draft
token counts only if it equals the target's sample.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight
from aserve.layers.norm import RMSNorm
from aserve.layers.vocabulary import Embedding, LMHead
from aserve.models.base import Carry


class DraftRound(Protocol):
    """The drafting for one step's requests. An offset counts from each one's newest token."""

    count: int  # drafts for each request
    states: Tensor  # what `catch_up` returned for the token before the newest

    def batch(self, offset: int) -> Batch:
        """One token of each request."""

    def block(self) -> Batch:
        """`Drafter.block` tokens of each request from offset 0, all of which see each other."""

    def sample(self, logits: Tensor, offset: int, columns: Tensor | None = None) -> Tensor:
        """Choose these tokens with the settings and the noise that the target will have there.

        For a smaller vocabulary, `columns` says where each token's logit is, or -1 if it has none.
        """


class Drafter(Module, ABC):
    taps: tuple[int, ...] = ()  # it reads the target's hidden states after so many layers
    state_width = 0  # of what `catch_up` returns
    reads_output = False  # whether it reads the target's last hidden state
    block = 0  # the tokens of a pass that drafts in parallel, or 0 for one pass a draft
    most_drafts: int  # unless `num_speculative_tokens` says otherwise

    @abstractmethod
    def catch_up(self, carry: Carry, batch: Batch, next_ids: Tensor) -> Tensor | None:
        """Write the cache for the tokens that the target has just run.

        It may return states: those of the tokens in `batch.needed`, or else of all.
        """

    @abstractmethod
    def draft(self, drafting: DraftRound) -> Tensor | None:
        """May return [requests, drafts]: each draft's chance, if those before it are accepted."""

    def declared_name(self, stored: str) -> str:
        return stored


class DraftVocabulary(Module):
    """A drafter's embedding and LM head: its own where its checkpoint has them, or the target's."""

    def __init__(
        self, target: tuple[Embedding, LMHead], own: tuple[Embedding, LMHead] | None = None
    ) -> None:
        self._target, self._own = target, own

    def weights(self) -> Iterator[Weight]:
        return (weight for part in self._own or () for weight in part.weights())

    def active_parameters(self) -> float:
        return (self._own or self._target)[1].active_parameters()

    def borrow(self, target: Loader) -> None:
        """In a pipeline, the last stage has not loaded the target's embedding."""
        self._target_loader = target

    def load(self, loader: Loader) -> None:
        embedding, head = self._target
        if self._own is not None:
            own_embedding, own_head = self._own
            if own_embedding.declared.name in loader.checkpoint:
                (embedding := own_embedding).load(loader)
            smaller = own_head.declared.shard.shape != head.declared.shard.shape
            if smaller or own_head.declared.name in loader.checkpoint:
                (head := own_head).load(loader)
        if embedding.table is None:
            embedding.load(self._target_loader)
        self._chosen = embedding, head

    def embed(self, ids: Tensor) -> Tensor:
        return self._chosen[0](ids)

    def logits(self, normed: Tensor) -> Tensor:
        return self._chosen[1](normed)


class JoinedNorms(Module):
    """The norms of a token's embedding and of a hidden state, side by side."""

    def __init__(self, token_norm: RMSNorm, state_norm: RMSNorm) -> None:
        self._token_norm, self._state_norm = token_norm, state_norm

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._join = loader.kernels.join_norms

    def __call__(self, embedded: Tensor, states: Tensor) -> Tensor:
        gains = self._token_norm.weight, self._state_norm.weight
        return self._join(embedded, states, *gains, self._token_norm.eps)


class SerialDrafter(Drafter):
    """It maps a token's hidden state and the next token to the next hidden state, over and over.

    The cache entry of such a pair lies at the position of the hidden state.
    """

    columns: Tensor | None = None  # as `DraftRound.sample` takes them

    @abstractmethod
    def advance(self, states: Tensor, next_ids: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def draft(self, drafting: DraftRound) -> None:
        states = drafting.states
        ids = drafting.sample(self.logits(states), 1, self.columns)
        for offset in range(drafting.count - 1):
            states = self.advance(states, ids, drafting.batch(offset))
            ids = drafting.sample(self.logits(states), offset + 2, self.columns)


def run_layers(layers: Sequence[Any], x: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The last layer's output, as a partial sum and a residual."""
    residual = None
    for layer in layers:
        x, residual = layer(x, residual, batch, batch.needed if layer is layers[-1] else None)
    return x, residual

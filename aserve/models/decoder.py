"""The skeleton of a decoder-only transformer: embedding, layers, final norm and LM head."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.placement import Placement
from aserve.core.rope_config import Count, PositionSettings, Positive, Size
from aserve.kernels.batch import Batch
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.norm import NormConfig, ResidualNorm, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.layers.vocabulary import Embedding, LMHead
from aserve.models.base import Carry, Model

ATTENTION_KINDS = ("full_attention", "sliding_attention")
_STAGE_OUTPUT, _TAP = "stage output", "hidden state for the drafter"


class DecoderConfig(PositionSettings, frozen=True, kw_only=True):
    """The keys that all families share. Defaults are transformers', for keys that are absent."""

    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # that `hidden_act` may name
    layer_kinds: ClassVar[tuple[str, ...]] = ()  # that `layer_types` may name; none if it is unread
    partial_rotary: ClassVar[bool] = False  # whether the family follows `partial_rotary_factor`
    norms_add_one: ClassVar[bool] = False  # whether its norms multiply by 1 + weight

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    layer_types: tuple[str, ...] | None = None
    sliding_window: int | None = None
    num_nextn_predict_layers: Count = 0  # draft layers, which some makers store after the others

    def __post_init__(self) -> None:
        if self.hidden_act not in self.activations:
            only = self.activations[0]
            raise ValueError(f"the activation {self.hidden_act} is not supported, only {only}")
        if unknown := sorted(set(self.listed_layers) - set(self.layer_kinds)):
            raise ValueError(f"layer_types has {', '.join(unknown)}, which is not supported")
        if self.listed_layers:
            self.require_every_layer("layer_types")
        if not self.head_size:
            raise ValueError("hidden_size is less than num_attention_heads")

    def require_every_layer(self, *keys: str) -> None:
        for key in keys:
            if 0 < (listed := len(getattr(self, key) or ())) < self.num_hidden_layers:
                raise ValueError(f"{key} names {listed} of {self.num_hidden_layers} layers")

    @property
    def listed_layers(self) -> tuple[str, ...]:
        """`layer_types`, where transformers follows it."""
        return (self.layer_types or ()) if self.layer_kinds else ()

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """The part of a head that is rotated."""
        if not self.partial_rotary or self.rope.rope_type == "proportional":
            return self.head_size
        return int(self.head_size * self.rope.partial_rotary_factor)

    @property
    def norm(self) -> NormConfig:
        return NormConfig(self.rms_norm_eps, self.norms_add_one)

    @property
    def attention_sizes(self) -> tuple[int, int, int]:
        """The hidden size, the query heads and the KV heads."""
        heads = self.num_attention_heads
        return self.hidden_size, heads, self.num_key_value_heads or heads

    def window(self, layer: int) -> int | None:
        """How many tokens the layer attends to, or None for all."""
        listed = self.listed_layers and self.listed_layers[layer] == "sliding_attention"
        return self.sliding_window if listed else None


C = TypeVar("C", bound=DecoderConfig)
# A layer maps (x, residual, batch, needed) to (x, residual). Its output is the sum of the two, and
# under tensor parallelism `x` is a partial sum. Both are left to the next norm, which fuses them.
LayerCall = Callable[[Tensor, Tensor | None, Batch, Tensor | None], tuple[Tensor, Tensor]]


class MtpParts(NamedTuple):
    """A family's multi-token prediction layers, and its names for the tensors around them."""

    layers: list[Module]
    token_norm: str
    state_norm: str
    projection: str
    output_norm: str


class FinalNorm(Protocol):
    def plain(self, x: Tensor, /) -> Tensor: ...


class Decoder(Model, Generic[C]):
    # The checkpoint's names.
    embedding_name = "model.embed_tokens"
    layers_name = "model.layers"
    norm_name = "model.norm"
    has_mtp = False  # whether `build_mtp` is right for the family
    partial_sums = True  # False where each layer reduces its own output

    def __init__(self, config: C, partition: Partition) -> None:
        self.config, self.partition = config, partition
        self.hidden_size = hidden = config.hidden_size
        self.carry = {"hidden": hidden}
        self.rotary = Rotary(config.rope, config.rotary_size)
        embedding = Embedding(self.embedding_name, config.vocab_size, hidden, partition)
        self._embedding: Embedding | None = embedding
        self.layers = [
            self.build_layer(f"{self.layers_name}.{index}", index)
            for index in range(config.num_hidden_layers)
        ]
        self._held = range(len(self.layers))
        self._norm: FinalNorm | None = self.build_norm()
        self._head: LMHead | None = LMHead("lm_head", embedding, tied=config.tie_word_embeddings)
        self._compiled: Sequence[Callable[..., Any]] = ()

    @abstractmethod
    def build_layer(self, name: str, index: int) -> Module:
        """A module that can be called as a `LayerCall`."""

    def build_norm(self) -> FinalNorm:
        return RMSNorm(self.norm_name, self.config.hidden_size, *self.config.norm)

    def embed(self, ids: Tensor) -> Carry:
        assert self._embedding is not None
        return {"hidden": self._embedding(ids)}

    def layer_calls(self, carry: Carry) -> Sequence[Callable[..., Any]]:
        return self._compiled or self.layers

    def forward(self, carry: Carry, batch: Batch, out: Carry) -> None:
        x, residual = carry["hidden"], None
        if self._held.start == 0 and "tap 0" in out:
            out["tap 0"].copy_(x)
        for index, layer in zip(self._held, self.layer_calls(carry), strict=True):
            x, residual = layer(
                x, residual, batch, batch.needed if index == self._held[-1] else None
            )
            if (images := batch.overlay) is not None and index < len(images.added):
                residual = residual + images.added[index].where(images.chosen[:, None], 0)
            if (tap := f"tap {index + 1}") in out:
                partial = self.partial_sums and self.partition.tp > 1
                whole = self._group.reduce(x.clone(), _TAP) if partial else x
                torch.add(whole, residual, out=out[tap])
        assert residual is not None
        if self.partial_sums:
            x = self._group.reduce(x, _STAGE_OUTPUT)
        if batch.needed is None:
            torch.add(x, residual, out=out["hidden"])
        else:
            out["hidden"][batch.needed] = x + residual

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head is not None
        return self._head(self.final_norm(hidden))

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self._norm is not None
        return self._norm.plain(hidden)

    @property
    def vocabulary(self) -> tuple[Embedding, LMHead]:
        """The embedding and the LM head. Call this before `keep_stage`, which may drop them."""
        assert self._embedding is not None and self._head is not None
        return self._embedding, self._head

    def build_mtp(self) -> MtpParts:
        """As DeepSeek and GLM store it: one more layer, like the last."""
        count = self.config.num_hidden_layers
        name = f"{self.layers_name}.{count}"
        around = (f"{name}.{each}" for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
        return MtpParts([self.build_layer(name, count - 1)], *around)

    @property
    def built_in_drafter(self) -> Literal["mtp", "dspark"] | None:
        return "mtp" if self.has_mtp and self.config.num_nextn_predict_layers else None

    def tap(self, depths: Sequence[int]) -> None:
        """Also carry the hidden state after each of these numbers of layers, for a drafter."""
        self.carry |= {f"tap {depth}": self.hidden_size for depth in depths}

    def is_draft_tensor(self, tensor: str) -> bool:
        first = self.config.num_hidden_layers
        drafts = range(first, first + self.config.num_nextn_predict_layers)
        stems = tuple(f"{self.layers_name}.{index}." for index in drafts)
        return tensor.startswith(stems) or super().is_draft_tensor(tensor)

    def keep_stage(self, placement: Placement, layers: range) -> None:
        self.layers, self._held = self.layers[layers.start : layers.stop], layers
        if self.partial_sums:
            next(self.find(ResidualNorm)).starts_stage = True
        if not placement.embeds:
            self._embedding = None
        if not placement.samples:
            self._norm = self._head = None

    def collectives(self) -> Iterator[Collective]:
        depths = {
            id(layer): index + 1 for index, layer in zip(self._held, self.layers, strict=True)
        }
        for child in self.children():
            yield from child.collectives()
            if self.partial_sums and f"tap {depths.get(id(child))}" in self.carry:
                yield Collective("all-reduce", _TAP, self.config.hidden_size)
            if child is self.layers[-1] and self.partial_sums:
                yield Collective("all-reduce", _STAGE_OUTPUT, self.config.hidden_size)

    def load_stage(self, loader: Loader, on_layer: Callable[[int], None]) -> None:
        self._group = loader.group
        for child in self.children():
            child.load(loader)
            if child in self.layers:
                on_layer(self.layers.index(child) + 1)

    def _compile_layers(self) -> None:
        """Compile a layer at a time, so that one compilation serves them all."""
        self._compiled = tuple(torch.compile(each.__call__, dynamic=True) for each in self.layers)

"""One step's tokens, as the layers and the attention kernels see them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

# A decode item is one split of the context of up to VERIFY_TOKENS consecutive tokens of a request:
# (token, row, begin, end, first, splits, count). The `splits` items of these `count` tokens lie
# together from index `first`. After drafts the host knows only an upper bound of a position, so the
# kernels cut `end` to the position on the device, and `begin` to the window.
ITEM_FIELDS = 7
VERIFY_TOKENS = 8
# A prefill tile is consecutive tokens of one piece: (first token, row, first position, count).
TILE_FIELDS = 4
TILE_TOKENS = 128
# A recurrent prefill is scanned in chunks, which end at multiples of this. It divides a GPU page.
CHUNK_TOKENS = 64


@dataclass(slots=True)
class Piece:
    """Consecutive tokens of one request, for the torch reference."""

    tokens: slice  # where they lie in the step
    slots: Tensor  # the cache slots of the context that they see, up to the piece's last token


@dataclass(slots=True)
class WorkLists:
    """What the GPU's attention does. The lengths are on the device, so that graphs can replay."""

    lengths: Tensor  # how many items, tiles and merges
    items: Tensor
    tiles: Tensor  # empty where the step only decodes
    arrivals: Tensor  # zeros, one for each item and KV head; the decode kernel leaves them zero
    # Only in a step that verifies drafts. By token: (first item, splits, index within the item).
    merges: Tensor | None = None


@dataclass(slots=True)
class LatentWork:
    """The same for latent attention, where each token is either absorbed or in a tile."""

    lengths: Tensor  # of the four lists below, in the order items, tiles, tokens, contexts
    items: Tensor  # decode items of one token each, which is an index into `tokens`
    tokens: Tensor  # the absorbed ones: (token, first item, splits)
    tiles: Tensor  # prefill tiles, with the first row of the expanded context in place of a row
    contexts: Tensor  # what to expand, TILE_TOKENS tokens each: (row, position, context's end)


class Lookahead(NamedTuple):
    """Where an image's tokens attend to each other both ways. One piece holds all that are new."""

    tokens: Tensor  # by token: how many of those after it it sees
    windowed_only: bool  # whether layers without a window stay causal


class Overlay(NamedTuple):
    """Embeddings from an image encoder, which take the place of some tokens' own."""

    chosen: Tensor  # by token
    vectors: Tensor
    added: tuple[Tensor, ...] = ()  # to those tokens after each of the first layers, as in Qwen3-VL

    def over(self, embeddings: Tensor) -> Tensor:
        return self.vectors.where(self.chosen[:, None], embeddings)


@dataclass(slots=True)
class AttentionMetadata:
    """For the layers of one cache group. A layer's cache is [slots, 2, KV heads, head size]."""

    positions: Tensor  # by token: its index in its request's context, and so in the cache
    rotary_positions: Tensor  # by token: the position that it is rotated for
    slots: Tensor  # by token: where its keys and values are written
    page_table: Tensor  # [rows, pages of a row]
    page_size: int
    pieces: list[Piece] = field(default_factory=list)
    work: WorkLists | None = None
    decodes: list[tuple[Tensor, Tensor, Tensor]] | None = None  # the reference groups them once
    decode_slots: tuple[Tensor, Tensor] | None = None  # for Numba: (token, begin, end), and slots
    latent_work: LatentWork | None = None
    rows: Tensor | None = None  # by token, for the kernels that take no work lists. It has a stride
    lookahead: Lookahead | None = None

    @property
    def decodes_one_token(self) -> bool:
        work = self.work
        decodes = work is not None and not len(work.tiles) and work.merges is None
        return decodes and len(self.positions) == 1

    def seen_ahead(self, window: int | None) -> Tensor | None:
        """By token, in a layer with this window. None if the layer is causal."""
        ahead = self.lookahead
        return None if ahead is None or (ahead.windowed_only and window is None) else ahead.tokens


class StateCache(NamedTuple):
    """One recurrent layer's cache. Its slots are the rows, and then the snapshots."""

    states: Tensor  # [slots, heads, value size, key size], in float32
    inputs: Tensor  # [slots, ring, channels]: the convolution's last inputs, by position
    drafts: Tensor | None  # [rows, ring, channels + gates]: its outputs for draft tokens


@dataclass(slots=True)
class StateMetadata:
    """For the recurrent layers.

    A state *absorbs* all tokens of a prefill, but only the first token of a decode. So it never
    holds a draft token that may be rejected, and the request's next step first absorbs the accepted
    ones. A token whose sample was deferred runs again, and is then not absorbed a second time.
    """

    tokens: Tensor  # by token: its row, and its offset in its piece
    positions: Tensor
    counts: Tensor  # how many decode pieces, pieces in all, and chunks
    pieces: Tensor  # the decodes first: (first token, row, tokens, tokens to absorb)
    absorbed: Tensor  # by piece: the tokens that its state has absorbed before this step
    chunks: Tensor  # of the prefills, empty in a step that has none: (first token, tokens)
    snapshots: Tensor  # [rows, pages]: the slot for the state at that page's end, or 0
    page_size: int


@dataclass(slots=True)
class Batch:
    groups: list[AttentionMetadata]  # by cache group
    ids: Tensor  # of the tokens
    state: StateMetadata | None = None
    # If given, the only tokens whose final hidden states are read. The last MLP skips the others.
    needed: Tensor | None = None
    overlay: Overlay | None = None  # on the first stage

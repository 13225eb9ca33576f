"""One step's tokens, as the kernels that touch the cache see them."""

from dataclasses import dataclass, field

from torch import Tensor

# A decode item is a span of one token's context: (token, row, begin, end, first, splits), where
# the token's `splits` items lie together from index `first`.
ITEM_FIELDS = 6
# A prefill tile is consecutive tokens of one piece: (first token, row, first position, count).
TILE_FIELDS = 4
TILE_TOKENS = 128


@dataclass(slots=True)
class Piece:
    """Consecutive tokens of one request, for the torch reference."""

    tokens: slice  # where they lie in the step
    slots: Tensor  # the cache slots of the request's tokens, up to the piece's last


@dataclass(slots=True)
class WorkLists:
    """What the GPU's attention does. The lengths are on the device, so that graphs can replay."""

    lengths: Tensor  # how many items, and how many tiles
    items: Tensor
    tiles: Tensor  # empty where the step only decodes
    arrivals: Tensor  # zeros, one for each item and KV head; the decode kernel leaves them zero


@dataclass(slots=True)
class LatentWork:
    """The same for latent attention, where each token is either absorbed or in a tile."""

    lengths: Tensor  # of the four lists below, in the order items, tiles, tokens, contexts
    items: Tensor  # decode items, whose token is an index into `tokens`
    tokens: Tensor  # the absorbed ones: (token, first item, splits)
    tiles: Tensor  # prefill tiles, with the first line of the expanded context for a row
    contexts: Tensor  # what to expand, TILE_TOKENS lines each: (row, position, context's end)


@dataclass(slots=True)
class Batch:
    """A layer's cache is [slots, 2, KV heads, head size]: keys and values side by side."""

    rows: Tensor  # by token
    positions: Tensor
    slots: Tensor
    page_table: Tensor  # [rows, pages of a row]
    page_size: int
    pieces: list[Piece] = field(default_factory=list)
    work: WorkLists | None = None
    decodes: list[tuple[Tensor, Tensor, Tensor]] | None = None  # the reference groups them once
    latent_work: LatentWork | None = None

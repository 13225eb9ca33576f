"""Images as the frontend, the scheduler and the ranks describe them to each other."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from aserve.core.errors import RequestError

MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200  # a processor that scales the shorter side up would exhaust memory

SourceKind = Literal["base64", "file", "pillow"]


def refusal(index: int, predicate: str) -> RequestError:
    """`index` counts a request's images from 0."""
    return RequestError(f"Image {index + 1} of the request {predicate}.", "messages")


class HostTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: Any  # a buffer, or None for all ones


class Image(Struct, frozen=True, kw_only=True, weakref=True):
    """An image as the model's processor leaves it."""

    digest: str  # of its file and the request's `cache_salt`
    tokens: int  # the embeddings that the encoder makes of it
    columns: int  # of those, if each has a row and a column as its rotary position. Otherwise 0
    inputs: dict[str, HostTensor]


class ImageSpan(NamedTuple):
    """Consecutive tokens of a prompt that take an image's embeddings. Each tile may have a span."""

    digest: str
    start: int
    end: int
    offset: int  # of its first token among the image's embeddings
    columns: int = 0


class Encoding(Struct, array_like=True):
    """The part of the encoder's work on an image that one step does."""

    first_layer: int
    end_layer: int
    image: Image | None  # with the first layer. Later parts go on from the encoder's own state


class ImageSupport(Struct, frozen=True, kw_only=True):
    """What the model's config and processor say about its images."""

    model_type: str  # of the whole checkpoint
    processor: str  # its class, for the status
    placeholder: str  # what a chat template writes for an image
    token_id: int  # what the processor then writes for each of the image's embeddings
    largest: Image  # with its pixels left out
    smallest: Image
    # The layers in which a span's tokens attend to each other both ways, and the longest such span.
    two_way: Literal["all", "windowed"] | None = None
    two_way_tokens: int = 0
    # For three-axis positions. By rotary frequency: 0 for time, 1 for the row, 2 for the column.
    rotary_axes: tuple[int, ...] = ()
    # How many of the first layers add a further embedding. Those follow a token's first one.
    added_layers: int = 0
    # Pixels that travel as bytes are multiplied by the first and added to the second, by channel.
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None


class EncoderSpec(NamedTuple):
    """What the scheduler needs in order to divide the encoder's work among steps."""

    layers: int  # that can run in different steps
    width: int
    patches_per_token: int
    tile: int | None  # the patches that attend to each other, unless all of an image's do
    two_way: bool
    cache_tokens: int  # of finished embeddings

    def layer_cost(self, tokens: int) -> float:
        """In patches. For each, linears take 24 width^2 operations and attention 4 width a key."""
        patches = tokens * self.patches_per_token
        return patches * (1 + (self.tile or patches) / (6 * self.width))

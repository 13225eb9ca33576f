"""The scheduler's part in images: when the encoder runs, and which embeddings the ranks keep.

An image is encoded when a prefill reaches it, so one that lies within a prefix hit never is.
"""

from collections import OrderedDict
from weakref import WeakValueDictionary

from aserve.core.capacity import Capacity
from aserve.core.images import EncoderSpec, Encoding, Image, ImageSpan
from aserve.core.steps import StepPlan
from aserve.sched.request import RequestState

PATCHES_PER_STEP_TOKEN = 4  # a step's budget for the encoder, against its budget of tokens


class EncoderSchedule:
    def __init__(self, spec: EncoderSpec, capacity: Capacity) -> None:
        self.encoded = 0  # images
        self._spec = spec
        self._budget = PATCHES_PER_STEP_TOKEN * capacity.step_tokens * spec.layers
        self._spent = 0.0  # in the step that is being planned
        self._cached: OrderedDict[str, int] = OrderedDict()  # tokens, least recently used first
        self._cached_tokens = 0
        self._stale: list[str] = []
        self._begun = "", 0  # the image that the encoder is in the middle of, and its next layer
        self._images: WeakValueDictionary[str, Image] = WeakValueDictionary()

    def share_pixels(self, request: RequestState) -> None:
        """Requests with the same image, such as the choices of one prompt, keep one copy of it."""
        request.images = {d: self._images.setdefault(d, each) for d, each in request.images.items()}

    def prepare(self, request: RequestState, end: int, room: int, plan: StepPlan) -> int:
        """Encode what the request's next piece needs. Returns where the piece can end.

        That is before the first image that this step cannot finish. A two-way span is never cut,
        so for its sake the piece may also grow, to `room` tokens at most.
        """
        for span in request.image_spans:
            if span.end <= request.planned or span.start >= end:
                continue
            fits = not self._spec.two_way or span.end - request.planned <= room
            if not fits or not self._encode(request.images[span.digest], plan):
                return max(span.start, request.planned)
            if self._spec.two_way:
                end = max(end, span.end)
        return end

    def settle(self, request: RequestState, end: int, plan: StepPlan) -> int:
        """The piece's end, given that its pages reach no further than `end`."""
        start = request.planned
        if self._spec.two_way and (cut := _containing(request.image_spans, end)):
            end = max(cut.start, start)
        plan.has_images |= start < min(end, request.image_spans[-1].end)
        return end

    def finish(self, plan: StepPlan) -> None:
        """The ranks drop embeddings only after the step, whose pieces may still read them."""
        self._spent = 0.0
        while self._cached_tokens > self._spec.cache_tokens and len(self._cached) > 1:
            digest, tokens = self._cached.popitem(last=False)
            self._cached_tokens -= tokens
            self._stale.append(digest)
        plan.evicted_images = [digest for digest in self._stale if digest not in self._cached]
        self._stale = []

    def forget(self) -> None:
        """Drop the cached embeddings, which a change of weights has made stale."""
        self._stale += self._cached
        self._cached.clear()
        self._cached_tokens, self._begun = 0, ("", 0)

    def _encode(self, image: Image, plan: StepPlan) -> bool:
        """Whether the image's embeddings will be there for this step's forward pass."""
        if image.digest in self._cached:
            self._cached.move_to_end(image.digest)
            return True
        cost, layers = self._spec.layer_cost(image.tokens), self._spec.layers
        first = self._begun[1] if self._begun[0] == image.digest else 0
        affordable = max(int((self._budget - self._spent) / cost), 0 if self._spent else 1)
        if (end := min(first + affordable, layers)) == first:
            return False
        self._spent += (end - first) * cost
        plan.encodings.append(Encoding(first, end, None if first else image))
        if end < layers:
            self._begun = image.digest, end
            return False
        self._begun = "", 0
        self._cached[image.digest] = image.tokens
        self._cached_tokens += image.tokens
        self.encoded += 1
        return True


def _containing(spans: list[ImageSpan], position: int) -> ImageSpan | None:
    return next((span for span in spans if span.start < position < span.end), None)

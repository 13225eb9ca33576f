"""A pooling request's inputs on their way through the engine, in packs that each fit one step."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from aserve.core.errors import RequestError
from aserve.core.messages import Submit
from aserve.core.pooling import InputSpan
from aserve.core.sampling import Sampling
from aserve.llm.generation import Generation
from aserve.llm.prepare import Job
from aserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from aserve.llm.engine import Engine

# For each group: one that runs, one behind it, and one on its way. A request's other packs wait in
# the frontend, so that a small request does not queue behind all of a large one.
_SUBMITTED_PACKS = 3


class Input(NamedTuple):
    ids: list[int]
    span: InputSpan


class PackLimits(NamedTuple):
    inputs: int
    tokens: int  # unless one input has more


class Pack(Generation):
    """To the ledger, the router and recovery, a pack is a request that ends with no token."""

    __slots__ = ("spans", "vectors")

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(Job(prompt=[], sampling=Sampling(max_tokens=1)), tokenizer, lambda: None)
        self.spans: list[InputSpan] = []
        self.vectors = b""  # a row of float32 for each input

    def submission(self, group: int) -> Submit:
        tokens = self.job.prompt
        return Submit(self.id, tokens, len(tokens), self.job.sampling, group, self.spans)

    def rows(self) -> Iterator[memoryview]:
        size, vectors = len(self.vectors) // len(self.spans), memoryview(self.vectors)
        return (vectors[start : start + size] for start in range(0, len(vectors), size))


def fill_packs(
    inputs: Iterable[Input], limits: PackLimits, tokenizer: Tokenizer, most_tokens: int | None
) -> list[Pack]:
    packs: list[Pack] = []
    total = 0
    for ids, span in inputs:
        total += len(ids)
        if most_tokens is not None and total > most_tokens:
            raise RequestError(f"The inputs have over {most_tokens} tokens in all. Send fewer.")
        full = not packs or len(packs[-1].spans) == limits.inputs
        if full or len(packs[-1].job.prompt) + len(ids) > limits.tokens:
            packs.append(Pack(tokenizer))
        packs[-1].job.prompt.extend(ids)
        packs[-1].spans.append(span)
    return packs


async def run_packs(
    engine: "Engine", packs: list[Pack], on_submit: Callable[[], None] = lambda: None
) -> None:
    """On the engine's loop. Returns when each has its vectors. Cancelling it aborts them."""
    unsubmitted, submitted = deque(packs), list[Pack]()
    news = asyncio.Event()
    try:
        while unsubmitted or submitted:
            while unsubmitted and len(submitted) < _SUBMITTED_PACKS * len(engine.supervisors):
                submitted.append(pack := unsubmitted.popleft())
                pack.wake = news.set
                on_submit()
                engine.submit(pack)
            await news.wait()
            news.clear()
            for pack in submitted:
                if pack.error:
                    raise pack.error
            submitted = [pack for pack in submitted if not pack.ended]
    finally:
        for pack in submitted:
            engine.abort(pack)

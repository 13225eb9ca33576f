"""A reader's view of a generation: the one stream of events behind every route and method."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from msgspec import Struct

from aserve.llm.generation import Generation
from aserve.llm.results import Completion, Ending, ToolCall, Usage
from aserve.text.dialects import new_call_id
from aserve.text.markup import Kind, Part
from aserve.text.parser import ReplyParser


class Delta(Struct, gc=False):
    """What is new in a reply. A reader that falls behind gets fewer and larger ones."""

    start: int  # the tokens that it covers
    end: int
    parts: list[Part]
    ending: Ending | None


class Reply:
    __slots__ = ("_parser", "_read", "blocks", "call_ids", "ending", "generation", "index")

    def __init__(self, generation: Generation, index: int = 0) -> None:
        self.generation = generation
        self.index = index  # among the choices of its request
        self.ending: Ending | None = None
        self.call_ids: list[str] = []
        self.blocks: list[tuple[Kind, list[str]]] = []  # the parts so far, like with like
        self._read = 0
        self._parser = ReplyParser(generation.job.markup) if generation.job.markup else None

    def read(self, most: int = 256) -> Delta | None:
        """Up to `most` new tokens. A failure is raised once all that came before it is read."""
        generation, start = self.generation, self._read
        ended = generation.ended  # looked at first, since another thread may be adding
        known = len(generation.texts)
        if start == known:
            if not ended or self.ending:
                return None
            if generation.error:
                raise generation.error
        end = self._read = min(known, start + most)
        last = end == generation.final_length or (ended and end == known and not generation.error)
        text = "".join(generation.texts[start:end])
        parts: list[Part] = [("text", text)] if text else []
        if self._parser:
            parts = self._parser.feed(text, last)
        for kind, piece in parts:
            if kind == "call":
                self.call_ids.append(new_call_id())
            if kind == "call" or not self.blocks or self.blocks[-1][0] != kind:
                self.blocks.append((kind, []))
            self.blocks[-1][1].append(piece)
        if last:
            called = self.call_ids and generation.finish_reason == "stop"
            self.ending = "tool_calls" if called else generation.finish_reason or "abort"
        return Delta(start, end, parts, self.ending)

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens read so far are reasoning, with its tags."""
        if not self._parser or not (spans := self._parser.reasoning_spans()):
            return 0
        ends = list(accumulate(map(len, self.generation.texts[: self._read])))
        return sum(
            bisect_left(ends, end) - bisect_right(ends, start) + 1
            for start, end in spans
            if start < end
        )

    def usage(self) -> Usage:
        prompt, made = len(self.generation.job.prompt), self._read
        return Usage(prompt, made, prompt + made, self.generation.cached_tokens)

    def completion(self) -> Completion:
        """The whole reply, once its generation has ended."""
        while self.read():
            pass
        assert self.ending
        generation, sampling = self.generation, self.generation.job.sampling
        texts: dict[Kind, list[str]] = {"text": [], "reasoning": [], "call": [], "arguments": []}
        for kind, pieces in self.blocks:
            texts[kind].append("".join(pieces))
        calls = zip(self.call_ids, texts["call"], texts["arguments"], strict=True)
        return Completion(
            text="".join(texts["text"]),
            finish_reason=self.ending,
            usage=self.usage(),
            reasoning="".join(texts["reasoning"]) or None,
            tool_calls=[ToolCall(*call) for call in calls],
            token_ids=generation.tokens,
            logprobs=generation.logprobs if generation.job.logprobs else None,
            top_logprobs=[*map(dict, generation.alternatives)] if sampling.top_logprobs else None,
            prompt_logprobs=None
            if sampling.prompt_logprobs is None
            else generation.prompt_logprobs,
        )

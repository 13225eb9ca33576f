"""Every open request, which of them the ranks hold, and what the ranks' output adds to each."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from aserve.core.errors import EngineError
from aserve.core.messages import FinishReason, Output
from aserve.llm.generation import Generation
from aserve.llm.packs import Pack
from aserve.llm.waker import Waker


class Ledger:
    def __init__(self, on_release: Callable[[Generation, bool], None]) -> None:
        """`on_release` is told when a request leaves its group, and whether to abort it there."""
        self.on_first_token: Callable[[Generation], None] = lambda generation: None
        self.on_gaps: Callable[[float, int], None] = lambda seconds, tokens: None
        self.on_end: Callable[[Generation], None] = lambda generation: None
        self.open: dict[Generation, None] = {}  # in order of arrival
        self.submitted: dict[int, Generation] = {}  # the open requests that some group holds
        self.prompt_tokens = self.cached_tokens = 0
        self._on_release = on_release
        self._ids = itertools.count()
        self._waker = Waker()
        self._steps: dict[int, tuple[int, float]] = {}  # by group: how many, and the last one's end

    def assign(self, generation: Generation, group: int) -> None:
        generation.id, generation.group = next(self._ids), group
        generation.assigned_at = time.monotonic()
        self.submitted[generation.id] = generation

    def release(self, generation: Generation, *, abort: bool) -> None:
        """Take a request from its group, if it has one. It stays open, and can go to another."""
        if self.submitted.pop(generation.id, None):
            self._on_release(generation, abort)

    def end(
        self,
        generation: Generation,
        reason: FinishReason | None = None,
        error: EngineError | None = None,
    ) -> None:
        del self.open[generation]
        if self.submitted.pop(generation.id, None):
            self._on_release(generation, False)
        generation.finish_reason, generation.error = reason, error
        if generation.job.images:  # a caller may keep the reply for much longer than the pixels
            generation.job = replace(generation.job, images=())
        generation.ended = True
        generation.wake()
        self.on_end(generation)

    def take(self, output: Output) -> None:
        submitted, now = self.submitted, time.monotonic()
        steps, step_began = self._steps.get(output.group, (0, 0.0))
        if output.counters.steps != steps:
            self._steps[output.group] = output.counters.steps, now
        for id in (*output.admitted, *output.vectors):
            if generation := submitted.get(id):
                _admit(generation, step_began)
        for id, count in output.cached_tokens.items():
            if (generation := submitted.get(id)) and not generation.tokens:
                generation.cached_tokens = count
        for id, scores in output.prompt_scores.items():
            if generation := submitted.get(id):
                generation.add_prompt_scores(scores)
        self._take_tokens(output, step_began, now)
        for id, vectors in output.vectors.items():
            if isinstance(pack := submitted.get(id), Pack):
                pack.vectors = vectors
                self.prompt_tokens += len(pack.job.prompt)
                self.end(pack, "stop")
        for id, reason in output.failed.items():
            if generation := submitted.get(id):
                self.end(generation, error=EngineError(reason))
        self._waker.release()

    def _take_tokens(self, output: Output, step_began: float, now: float) -> None:
        """This loop runs for every token that is served, so it does as little as it can."""
        submitted, due = self.submitted, self._waker.due
        finished, alternatives = output.finished, output.alternatives
        last = {id: index for index, id in enumerate(output.ids)} if finished else {}
        arrivals = []  # of the token before each one
        for index, id in enumerate(output.ids):
            if (generation := submitted.get(id)) is None:
                continue
            if generation.tokens:
                arrivals.append(generation.last_token_at)
            else:
                _admit(generation, step_began)
                self._count_first_token(generation, now)
            generation.last_token_at = now
            if index in alternatives:
                generation.alternatives.append(alternatives[index])
            finish = finished[id] if id in finished and index == last[id] else None
            if finish := generation.add(output.tokens[index], output.logprobs[index], finish):
                if id not in finished:  # a stop string, which the ranks cannot see
                    self.release(generation, abort=True)
                self.end(generation, finish)
            else:
                due[generation.wake] = None
        for arrival, tokens in itertools.groupby(arrivals):
            self.on_gaps(now - arrival, len([*tokens]))

    def _count_first_token(self, generation: Generation, now: float) -> None:
        generation.first_token_at = now
        self.prompt_tokens += len(generation.job.prompt)
        self.cached_tokens += generation.cached_tokens
        self._waker.urgent.append(generation.wake)
        self.on_first_token(generation)


def _admit(generation: Generation, step_began: float) -> None:
    """A step begins when the one before it ends or, on an idle device, when a request arrives."""
    generation.admitted_at = generation.admitted_at or max(step_began, generation.assigned_at)

"""How much work the server holds at once, and how a request's choices reach the engine."""

import asyncio
from collections import deque

from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.llm.packs import Pack, run_packs
from aserve.llm.prepare import Job
from aserve.llm.reply import Reply
from aserve.server.wire import try_again

MAX_LOGPROBS = 1 << 24  # about 250 MB
_USUAL_REPLY_TOKENS = 1024  # what a reply counts as if only the model or the window will end it
# The ranks hold a copy of the prompt for each choice, so a request's choices go to them in turns.
_SUBMITTED_TOKENS = 1 << 21
_TOKENS_PER_TURN = 1 << 16  # of the event loop, which encodes them
_CHOICES_PER_TURN = 16


class Admission:
    """Counts choices and logprobs. A request past either cap is admitted only when it is alone."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine = engine
        self.preparing = 0  # requests whose size is not known yet
        self.unsubmitted = 0  # choices that are admitted, and not yet with the engine
        self.logprobs = 0
        self._capacity = capacity

    def check_room(self) -> None:
        """Refuse a request if the queue is full, before any work is spent on it."""
        if len(self.engine.open) + self.unsubmitted + self.preparing >= self._capacity:
            raise try_again(f"The queue is full: it holds {self._capacity} requests.")

    def admit(self, choices: int, logprobs: int) -> None:
        held = len(self.engine.open) + self.unsubmitted
        if held and held + choices > self._capacity:
            raise try_again(
                f"The queue has no room for {choices} choices: {held} of {self._capacity} are open."
            )
        if logprobs and self.logprobs and self.logprobs + logprobs > MAX_LOGPROBS:
            raise try_again(
                f"This request asks for {logprobs} logprobs, others hold {self.logprobs}, and the "
                f"limit is {MAX_LOGPROBS}."
            )
        self.unsubmitted += choices
        self.logprobs += logprobs

    async def run_packs(self, packs: list[Pack]) -> None:
        """Admit a pooling request, each of whose packs counts as a choice, and run it."""
        self.admit(left := len(packs), 0)

        def note_submission() -> None:
            nonlocal left
            left -= 1
            self.unsubmitted -= 1

        try:
            await run_packs(self.engine, packs, note_submission)
        finally:
            self.unsubmitted -= left


class AdmittedChoices:
    """One request's choices, from their admission until `close`."""

    def __init__(self, admission: Admission, jobs: list[Job], n: int) -> None:
        """Raises a `Refusal` if there is no room for `n` choices of each job."""
        self.replies: list[Reply] = []
        self._admission, self._engine = admission, admission.engine
        self._jobs, self._n = jobs, n
        self._unsubmitted = len(jobs) * n
        self._logprobs = sum(_logprobs(job, n, self._engine.preparer.window) for job in jobs)
        self._queue: deque[Generation] = deque()
        self._submitted: list[Generation] = []
        self._news = asyncio.Event()
        admission.admit(self._unsubmitted, self._logprobs)

    async def start(self) -> None:
        tokenizer, wake = self._engine.preparer.tokenizer, self._news.set
        for job in self._jobs:
            first = Generation(job, tokenizer, wake)
            for index in range(self._n):
                generation = Generation(job.choice(index), tokenizer, wake) if index else first
                generation.share_prompt_scores(first)
                self._queue.append(generation)
                self.replies.append(Reply(generation, len(self.replies)))
                if len(self.replies) % (4 * _CHOICES_PER_TURN) == 0:
                    await asyncio.sleep(0)
        await self._submit()

    async def wait(self) -> None:
        """Until some choice has something new to read."""
        await self._news.wait()
        self._news.clear()
        if self._queue:
            await self._submit()

    def has_prompt_scores(self, reply: Reply) -> bool:
        """A prompt is scored once, by its first choice, before that choice's first token."""
        first = self.replies[reply.index - reply.index % self._n].generation
        return first is reply.generation or bool(first.texts or first.finish_reason)

    def close(self) -> None:
        self._admission.unsubmitted -= self._unsubmitted
        self._admission.logprobs -= self._logprobs
        for generation in self._submitted:
            self._engine.abort(generation)

    async def _submit(self) -> None:
        self._submitted = [each for each in self._submitted if not each.ended]
        tokens = at_last_turn = sum(map(_size, self._submitted))
        while self._queue and tokens < _SUBMITTED_TOKENS:
            self._submitted.append(generation := self._queue.popleft())
            self._unsubmitted -= 1
            self._admission.unsubmitted -= 1
            self._engine.submit(generation)
            tokens += _size(generation)
            due = len(self._submitted) % _CHOICES_PER_TURN == 0
            if due or tokens - at_last_turn > _TOKENS_PER_TURN:
                at_last_turn = tokens
                await asyncio.sleep(0)


def _size(generation: Generation) -> int:
    """What a choice takes in the ranks' memory, counted in tokens."""
    sampling = generation.job.sampling
    lists = len(sampling.allowed_token_ids) + sum(map(len, sampling.bad_words))
    return len(generation.job.prompt) + lists + len(sampling.grammar or "") // 16


def _logprobs(job: Job, n: int, window: int) -> int:
    """How many the frontend holds once a prompt's choices have ended."""
    sampling, count = job.sampling, 0
    if sampling.prompt_logprobs is not None:
        count += len(job.prompt) * (1 + sampling.prompt_logprobs)
    if job.logprobs:
        tokens = sampling.max_tokens
        if sampling.stop_token_ids and len(job.prompt) + tokens >= window:
            tokens = min(tokens, max(sampling.min_tokens, _USUAL_REPLY_TOKENS))
        count += n * tokens * (1 + sampling.top_logprobs)
    return count

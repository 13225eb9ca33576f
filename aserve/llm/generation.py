"""A request while the ranks work on it: its tokens so far, and their text."""

import time
from collections.abc import Callable

import msgspec

from aserve.core.errors import EngineError
from aserve.core.messages import FinishReason, Submit
from aserve.core.steps import PromptScores
from aserve.llm.alternatives import PackedAlternatives
from aserve.llm.prepare import Job
from aserve.text.detokenizer import Detokenizer
from aserve.text.markers import MarkerScanner
from aserve.text.tokenizer import Tokenizer


class Generation:
    """Written on the engine's loop, and read from any thread, at the reader's own pace.

    The lists only grow, `texts` grows last, and `ended` is set after all else.
    """

    __slots__ = (
        "_detokenizer", "_min_tokens", "_scanner", "_stop_ids", "admitted_at", "alternatives",
        "assigned_at", "began", "cached_tokens", "ended", "error", "final_length", "finish_reason",
        "first_token_at", "group", "id", "job", "last_token_at", "logprobs", "prompt_alternatives",
        "prompt_logprobs", "stop_string", "texts", "tokens", "wake",
    )  # fmt: skip

    def __init__(self, job: Job, tokenizer: Tokenizer, wake: Callable[[], object]) -> None:
        """`wake` is called on the engine's loop when there is something new to read."""
        self.id = -1  # given anew at each submission, so late output of an earlier one is dropped
        self.group = 0  # the data-parallel group of its last submission, among all replicas
        self.job = job
        self.wake = wake
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.alternatives = PackedAlternatives()  # empty unless they were asked for
        self.texts: list[str] = []
        self.prompt_logprobs: list[float | None] = [None]
        self.prompt_alternatives = PackedAlternatives([[]])
        self.cached_tokens = 0
        self.began = self.assigned_at = self.first_token_at = self.last_token_at = time.monotonic()
        self.admitted_at = 0.0  # when its first step began. Known once that step has ended
        self.ended = False
        self.finish_reason: FinishReason | None = None  # stays None if it was aborted, or failed
        self.final_length: int | None = None  # set before the last token is
        self.stop_string: str | None = None
        self.error: EngineError | None = None
        self._detokenizer = Detokenizer(tokenizer, job.hidden, job.opens_turn)
        self._scanner = MarkerScanner(job.stops) if job.stops else None
        self._stop_ids = job.sampling.stop_token_ids
        self._min_tokens = job.sampling.min_tokens

    def submission(self, group: int) -> Submit:
        """What a rank needs to begin the reply, or to go on from where another rank left it."""
        job, sampling = self.job, self.job.sampling
        if self.tokens:
            sampling = msgspec.structs.replace(sampling, prompt_logprobs=None)
        submit = Submit(self.id, job.prompt + self.tokens, len(job.prompt), sampling, group)
        if job.images:
            submit.images = {each.image.digest: each.image for each in job.images}
            submit.image_spans = [*job.image_spans]
        return submit

    def add(self, token: int, logprob: float, finish: FinishReason | None) -> FinishReason | None:
        """Take in a token. Returns why the reply ends with it, which a stop string may decide."""
        if self.job.prompt_only:
            return "length"
        silent = finish and token in self._stop_ids and not self.job.keeps_stop
        text = "" if silent else self._detokenizer.add(token)
        if self._scanner is not None and len(self.tokens) >= self._min_tokens:
            text, stop, _ = self._scanner.scan(text)
            if stop:
                self.stop_string, finish = stop, "stop"
                text += stop if self.job.keeps_stop else ""
            elif finish:
                text += self._scanner.held
        if finish:
            self.finish_reason, self.final_length = finish, len(self.tokens) + 1
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.texts.append(text)
        return finish

    def share_prompt_scores(self, scorer: "Generation") -> None:
        """Read those that another choice of the same prompt gets."""
        self.prompt_logprobs = scorer.prompt_logprobs
        self.prompt_alternatives = scorer.prompt_alternatives

    def add_prompt_scores(self, scores: PromptScores) -> None:
        # New ranks score the prompt from its start again.
        self.prompt_logprobs[scores.start :] = scores.logprobs
        self.prompt_alternatives.replace_from(scores.start, scores.alternatives)

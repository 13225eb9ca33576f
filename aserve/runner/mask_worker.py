"""The process that computes token masks: `python -m aserve.runner.mask_worker`. It has no torch.

It is a process because llguidance holds the GIL while it reads a vocabulary, which would stop a
rank's loop. Compiling a grammar and computing a mask release the GIL, so each job gets a thread.
Jobs and replies are JSON lines on standard input and output. Masks go to shared memory.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from msgspec import Struct, json, structs

from aserve.core.capacity import LONGEST_DRAFT
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.core.sampling import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")
_STACK_BYTES = 16 << 20  # llguidance recurses. The frontend has tried each grammar on less
_GRAMMARS_KEPT = 4  # compiled ones, for a request's other choices and an agent's next turn
_LOOK_AHEAD = 0.002  # seconds into a job, after which it leaves its other drafts without masks


class MaskJob(Struct, array_like=True):
    ticket: int
    row: int
    tokens: list[int]  # of the reply, since this row's last job
    drafts: list[int]  # that follow those
    sampling: Sampling | None = None  # with a request's first job
    same_grammar: bool = False  # as the last that was sent: choices share one, and it can be long


class MaskReply(Struct, array_like=True):
    ticket: int
    masks: int  # one after the job's tokens, and one after each of its first drafts
    seconds: float  # until the first mask
    failure: str | None


def row_shape(vocabulary: int) -> tuple[int, int]:
    """A mask for each sample of a piece, with one bit for each token in words of 32."""
    return 1 + LONGEST_DRAFT, -(-vocabulary // 32)


def mask_table(descriptor: int, vocabulary: int) -> np.ndarray:
    return np.frombuffer(mmap(descriptor, 0), np.uint32).reshape(-1, *row_shape(vocabulary))


class ReplyConstraint:
    """One request's grammar, allowed tokens and bad words, and its reply so far."""

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._stops = [stop for stop in sampling.stop_token_ids if stop < vocabulary]
        self._reply: list[int] = []
        self._matcher: LLMatcher | None = None

    def advance(self, tokens: list[int], compile: Callable[[str], "LLMatcher"]) -> np.ndarray:
        """Which tokens may follow these."""
        self._reply += tokens
        if self._sampling.grammar is not None:
            self._matcher = self._matcher or compile(self._sampling.grammar)
            self._matcher.consume_tokens([token for token in tokens if token not in self._stops])
        allowed = self._allowed(self._matcher, self._reply)
        if self._matcher and self._matcher.is_error():
            raise ValueError(self._matcher.get_error())
        return allowed

    def look_ahead(
        self, allowed: np.ndarray, drafts: list[int], deadline: float
    ) -> Iterator[np.ndarray]:
        """Which tokens may follow each draft, for as long as the reply could go on with it."""
        matcher, reply = self._matcher, self._reply
        for draft in drafts:
            goes_on = draft < self._vocabulary and allowed[draft] and draft not in self._stops
            if not goes_on or time.monotonic() > deadline:
                return
            if matcher:
                # llguidance's `rollback` would spare the copy. But it refuses some grammars, and in
                # version 1.9 it leaves others with wrong masks.
                matcher = matcher.deep_copy() if matcher is self._matcher else matcher
                matcher.consume_token(draft)
            allowed = self._allowed(matcher, reply := [*reply, draft])
            if matcher and matcher.is_error():  # `advance` raises, if the reply does go this way
                return
            yield allowed

    @cached_property
    def _listed(self) -> np.ndarray:
        size = self._vocabulary
        listed = np.zeros(-(-size // 32) * 32, bool)
        listed[[id for id in self._sampling.allowed_token_ids if id < size] or slice(size)] = True
        return listed

    def _allowed(self, matcher: "LLMatcher | None", reply: list[int]) -> np.ndarray:
        allowed, size = self._listed.copy(), self._vocabulary
        if matcher:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            parsed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
            parsed[self._stops] = matcher.is_accepting()  # where the reply is whole, and only there
            allowed[:size] &= parsed
        for *start, last in self._sampling.bad_words:
            if last < size and (not start or reply[-len(start) :] == start):
                allowed[last] = False
        return allowed


class MaskWorker:
    def __init__(self, folder: Path, vocabulary: int, descriptor: int) -> None:
        self._vocabulary = vocabulary
        self._masks = mask_table(descriptor, vocabulary)
        self._constraints: dict[int, ReplyConstraint] = {}  # by row
        self._rows_lock = threading.Lock()
        self._tokens = _once_each(lambda _: load_vocabulary(folder, vocabulary))
        self._compiled = _once_each(lambda grammar: new_matcher(self._tokens(""), grammar))

    def serve(self) -> None:
        os.nice(10)  # on a CPU, many masks at once must not take the cores from the model
        threading.stack_size(_STACK_BYTES)
        threads = ThreadPoolExecutor(2 * len(self._masks))
        grammar = None
        for line in sys.stdin.buffer:
            for job in json.decode(line, type=list[MaskJob]):
                if job.sampling is not None:
                    grammar = grammar if job.same_grammar else job.sampling.grammar
                    sampling = structs.replace(job.sampling, grammar=grammar)
                    with self._rows_lock:
                        self._constraints[job.row] = ReplyConstraint(sampling, self._vocabulary)
                threads.submit(self._run, job, self._constraints[job.row])

    def _run(self, job: MaskJob, constraint: ReplyConstraint) -> None:
        started, reply = time.monotonic(), MaskReply(job.ticket, 0, 0.0, None)
        try:
            masks = [constraint.advance(job.tokens, lambda text: self._compiled(text).deep_copy())]
            reply.seconds = time.monotonic() - started
            masks += constraint.look_ahead(masks[0], job.drafts, started + _LOOK_AHEAD)
            words = [np.packbits(mask, bitorder="little").view(np.uint32) for mask in masks]
            with self._rows_lock:
                if self._constraints[job.row] is constraint:  # or another request has the row now
                    self._masks[job.row, : len(words)] = words
            reply.masks = len(words)
        except BaseException as error:  # a panic in Rust is no `Exception`
            reason = str(error).partition("\n")[0][:300]
            reply.failure = f"The grammar could not be followed: {reason}"
        # A pipe keeps a write of this size whole, so threads cannot mix their lines.
        os.write(1, json.encode(reply) + b"\n")


def _once_each(make: Callable[[str], T]) -> Callable[[str], T]:
    """A small cache. Threads that ask for the same key at once wait for the first one's result."""

    @lru_cache(_GRAMMARS_KEPT)
    def slot(key: str) -> tuple[threading.Lock, list[T]]:
        return threading.Lock(), []

    def get(key: str) -> T:
        lock, made = slot(key)
        with lock:
            if not made:
                made.append(make(key))
            return made[0]

    return get


if __name__ == "__main__":
    MaskWorker(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])).serve()
    os._exit(0)  # without waiting for a slow job: the rank that asked for it has gone

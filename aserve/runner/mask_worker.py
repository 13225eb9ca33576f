"""The process that computes token masks: `python -m aserve.runner.mask_worker`. It has no torch.

It is a process because llguidance holds the GIL while it reads a vocabulary, which would stop a
rank's loop. Compiling a grammar and computing a mask release the GIL, so each job gets a thread.
Jobs and replies are JSON lines on standard input and output. Masks go to shared memory.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from msgspec import Struct, json, structs

from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.core.sampling import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")
_STACK_BYTES = 16 << 20  # llguidance recurses. The frontend has tried each grammar on less
_GRAMMARS_KEPT = 4  # compiled ones, for a request's other choices and an agent's next turn


class MaskJob(Struct, array_like=True):
    ticket: int
    row: int
    tokens: list[int]  # of the reply, since this row's last job
    sampling: Sampling | None = None  # with a request's first job
    same_grammar: bool = False  # as the last that was sent: choices share one, and it can be long


class MaskReply(Struct, array_like=True):
    ticket: int
    seconds: float
    failure: str | None


def mask_table(descriptor: int, vocabulary: int) -> np.ndarray:
    """[rows, words]: one bit for each token."""
    return np.frombuffer(mmap(descriptor, 0), np.uint32).reshape(-1, -(-vocabulary // 32))


class ReplyConstraint:
    """One request's grammar, allowed tokens and bad words, and its reply so far."""

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._reply: list[int] = []
        self._matcher: LLMatcher | None = None

    def advance(self, tokens: list[int], compile: Callable[[str], "LLMatcher"]) -> np.ndarray:
        """The mask for the token after these."""
        sampling, size = self._sampling, self._vocabulary
        self._reply += tokens
        allowed = np.zeros(-(-size // 32) * 32, bool)
        allowed[[id for id in sampling.allowed_token_ids if id < size] or slice(size)] = True
        if sampling.grammar is not None:
            self._matcher = self._matcher or compile(sampling.grammar)
            allowed[:size] &= self._follow_grammar(self._matcher, tokens)
        for *start, last in sampling.bad_words:
            if last < size and (not start or self._reply[-len(start) :] == start):
                allowed[last] = False
        return np.packbits(allowed, bitorder="little").view(np.uint32)

    def _follow_grammar(self, matcher: "LLMatcher", tokens: list[int]) -> np.ndarray:
        stops = [stop for stop in self._sampling.stop_token_ids if stop < self._vocabulary]
        matcher.consume_tokens([token for token in tokens if token not in stops])
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        allowed = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)
        allowed[stops] = matcher.is_accepting()  # where the reply is whole, and nowhere else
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
        started, failure = time.monotonic(), None
        try:
            mask = constraint.advance(job.tokens, lambda text: self._compiled(text).deep_copy())
            with self._rows_lock:
                if self._constraints[job.row] is constraint:  # or another request has the row now
                    self._masks[job.row] = mask
        except BaseException as error:  # a panic in Rust is no `Exception`
            reason = str(error).partition("\n")[0][:300]
            failure = f"The grammar could not be followed: {reason}"
        # A pipe keeps a write of this size whole, so threads cannot mix their lines.
        os.write(1, json.encode(MaskReply(job.ticket, time.monotonic() - started, failure)) + b"\n")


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

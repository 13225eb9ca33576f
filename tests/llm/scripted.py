"""Stand-ins for the ranks, which say what a test tells them to and fail when it wants.

`python -m tests.llm.scripted serve FOLDER` is the real command line over them, with a step every
STEP_SECONDS: what then limits the speed is the frontend.
"""

import asyncio
import os
import time
from pathlib import Path
from types import SimpleNamespace

from aserve.core.capacity import Capacity
from aserve.core.errors import EngineError, StartupError
from aserve.core.messages import Counters, Output, RankInfo, Ready, Submit
from aserve.core.steps import PromptScores
from aserve.text.tokenizer import Tokenizer


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class ScriptedRanks:
    def __init__(self, step_seconds=0.001):
        self.step_seconds = step_seconds
        self.script = None  # the reply's tokens; without one, a function of seed and position
        self.poison = lambda submit: False  # true of a request that makes a step fail
        self.failing_starts = 0
        self.restartable = True
        self.path = {"device": "none"}
        self.paused = False
        self.stuck = set()  # the seeds of requests that get no token
        self.may_start = asyncio.Event()
        self.may_start.set()
        self.submits = []
        self.current = None  # the deployment that started last
        self.replicas = {}
        self.broken_replicas = set()  # which refuse to start

    def install(self, setattr):
        setattr("aserve.llm.supervisor.Deployment", self)
        setattr("aserve.llm.engine.launch_workers", lambda _: SimpleNamespace(close=lambda: None))
        return self

    def say(self, text):
        self.script = self.tokenizer.encode(text, add_special_tokens=False, limit=1 << 20)

    def last_prompt(self):
        submit = self.submits[-1]
        return self.tokenizer.decode(submit.tokens[: submit.prompt_length])

    async def start(self, load, workers, *, on_output, on_progress, trace):
        await asyncio.sleep(0.01)
        await self.may_start.wait()
        if self.failing_starts or load.replica in self.broken_replicas:
            self.failing_starts = max(self.failing_starts - 1, 0)
            raise StartupError("The scripted ranks refused to start.")
        self.tokenizer = Tokenizer(Path(load.tokenizer or load.folder))
        self.current = self.replicas[load.replica] = _Deployment(self, load, on_output)
        return self.current


class _Deployment:
    label = ""

    def __init__(self, ranks, load, on_output):
        window = load.options.max_model_len or load.config.context_length
        capacity = Capacity(
            rows=load.options.max_num_seqs,
            step_tokens=512,
            max_model_len=window,
            pages=4096,
            page_size=16,
            reuses_prefixes=load.options.enable_prefix_caching,
        )
        rank = RankInfo(rank=0, pid=os.getpid(), host="here", layers=(0, 4), path=ranks.path)
        self.ready = Ready(capacity=capacity, ranks=[rank], phase_seconds={})
        self.restartable = ranks.restartable
        self.requests = {}
        self.busy_seconds = [0.0]
        self._groups = load.options.dp
        self._ranks, self._on_output = ranks, on_output
        self._words = min(load.tokenizer_size - 3, 30000)
        self._stepping = asyncio.create_task(self._step_for_ever())
        self.dead = self.closed = False

    def send(self, message):
        if isinstance(message, Submit):
            self._ranks.submits.append(message)
            del self._ranks.submits[:-64]
            self.requests[message.id] = message
        elif submit := self.requests.pop(message.id, None):
            assert submit.group == message.group

    def kill(self):
        self.dead = True

    async def failure(self):
        await asyncio.shield(self._stepping)
        return EngineError("The scripted ranks died.")

    async def close(self):
        self._stepping.cancel()
        self.closed = True

    async def _step_for_ever(self):
        due = time.monotonic()
        while True:
            due += self._ranks.step_seconds
            if (wait := due - time.monotonic()) > 0:  # real ranks do not wait for a busy frontend
                await asyncio.sleep(max(wait, 0.001))
            elif wait < -0.1:
                await asyncio.sleep(0)
                due = time.monotonic()
            for group in range(self._groups):
                held = [submit for submit in self.requests.values() if submit.group == group]
                running = held[: self.ready.capacity.rows]
                if self.dead or any(map(self._ranks.poison, running)):
                    return
                output = Output(counters=Counters(free_pages=4096), group=group)
                for submit in [] if self._ranks.paused else running:
                    if submit.sampling.seed not in self._ranks.stuck:
                        self._advance(submit, output)
                left = len(held) - len(output.finished)
                output.counters.running = min(left, self.ready.capacity.rows)
                output.counters.waiting = left - output.counters.running
                self._on_output(output)

    def _advance(self, submit, output):
        sampling, script = submit.sampling, self._ranks.script
        made = len(submit.tokens) - submit.prompt_length
        if script is None:
            token = 3 + hash((sampling.seed, made)) % self._words
        else:
            token = script[made] if made < len(script) else sampling.stop_token_ids[0]
        if not made and sampling.prompt_logprobs is not None and submit.prompt_length > 1:
            others = [[(3, -0.5)][: sampling.prompt_logprobs] for _ in submit.tokens[1:]]
            output.prompt_scores[submit.id] = PromptScores(1, [-2.0] * len(others), others)
        if sampling.top_logprobs:
            others = [(token, -1.0), *((3 + n, -2.0 - n) for n in range(sampling.top_logprobs - 1))]
            output.alternatives[len(output.ids)] = others
        submit.tokens.append(token)
        output.ids.append(submit.id)
        output.tokens.append(token)
        output.logprobs.append(-1.0)
        if token in sampling.stop_token_ids or made + 1 == sampling.max_tokens:
            output.finished[submit.id] = "stop" if token in sampling.stop_token_ids else "length"
            del self.requests[submit.id]


if __name__ == "__main__":
    from unittest.mock import patch

    from aserve.cli.main import main

    ranks = ScriptedRanks(float(os.environ.get("STEP_SECONDS", 0.001)))
    ranks.install(lambda name, value: patch(name, value).start())
    main()

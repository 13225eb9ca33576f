"""Drives real ranks through `Deployment`, as the frontend does."""

import asyncio
import json
import sys
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from aserve.core.messages import Abort, Load, Submit
from aserve.core.model_config import parse_model_config, read_model_config
from aserve.core.options import Options
from aserve.core.sampling import Sampling
from aserve.workers.deployment import Deployment
from aserve.workers.pool import Workers
from aserve.workers.trace import TraceFile

TOY_SIZES = dict(vocab_size=251, num_hidden_layers=8, num_attention_heads=2, num_experts=8)
TOY_CONFIG = parse_model_config(
    TOY_SIZES | dict(model_type="llama", max_position_embeddings=2**18), Path("config.json")
)


class ToyWorkers(Workers):
    _program = (sys.executable, "-m", "tests.workers.toy_rank")


def toy_load(script=None, **options):
    options = Options(**{"device": "cpu"} | options)
    model = json.dumps(script or {})
    return Load(model=model, folder="", config=TOY_CONFIG, options=options, tokenizer_size=251)


def real_load(folder, **options):
    config = read_model_config(folder, options.get("model_impl", "auto"))
    options = Options(**{"device": "cpu", "dtype": "float32"} | options)
    return Load(
        model="model", folder=str(folder), config=config, options=options, tokenizer_size=259
    )


class Client:
    def __init__(self):
        self.ids = count()
        self.tokens, self.logprobs = defaultdict(list), defaultdict(list)
        self.prompt_logprobs = defaultdict(list)
        self.ended, self.cached, self.progress = {}, {}, []
        self.counters = None  # the latest of any group
        self.by_group, self.group_of = {}, {}
        self.changed = asyncio.Event()

    @property
    def pids(self):
        return [rank.pid for rank in self.deployment.ready.ranks]

    def take(self, output):
        for request, token, logprob in zip(output.ids, output.tokens, output.logprobs, strict=True):
            self.tokens[request].append(token)
            self.logprobs[request].append(logprob)
        for request, scores in output.prompt_scores.items():
            self.prompt_logprobs[request] += scores.logprobs
        self.ended |= output.finished | output.failed
        self.cached |= output.cached_tokens
        self.counters = self.by_group[output.group] = output.counters
        self.changed.set()

    def submit(self, prompt, max_tokens, group=0, **sampling):
        request = next(self.ids)
        self.group_of[request] = group
        sampling = Sampling(max_tokens=max_tokens, **{"temperature": 0.0} | sampling)
        self.deployment.send(Submit(request, prompt, len(prompt), sampling, group))
        return request

    def abort(self, request):
        self.deployment.send(Abort(request, self.group_of.get(request, 0)))

    async def until(self, condition):
        """Raises the ranks' failure if that comes first."""

        async def reached():
            while not condition():
                self.changed.clear()
                await self.changed.wait()

        tasks = [asyncio.create_task(each) for each in (reached(), self.deployment.failure())]
        try:
            done, _ = await asyncio.wait(tasks, timeout=120, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        assert done, "the ranks neither answered nor failed"
        if error := done.pop().result():
            raise error

    async def generate(self, prompt, max_tokens, **sampling):
        request = self.submit(prompt, max_tokens, **sampling)
        await self.until(lambda: request in self.ended)
        return self.tokens[request]

    async def all_pages_return(self):
        pages = self.deployment.ready.capacity.pages
        groups = self.by_group.values()
        await self.until(lambda: all(c.free_pages == pages and not c.waiting for c in groups))


@asynccontextmanager
async def serving(load, workers):
    client = Client()
    client.groups = load.options.dp
    async with AsyncExitStack() as stack:
        if trace := load.options.trace and TraceFile(load.options.trace, load.options.ranks):
            stack.callback(trace.close)
        client.deployment = await Deployment.start(
            load, workers, on_output=client.take, on_progress=client.progress.append, trace=trace
        )
        stack.push_async_callback(client.deployment.close)
        yield client


def living(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found

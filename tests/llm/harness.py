"""An engine over scripted ranks, on the test's own event loop."""

import asyncio
from contextlib import asynccontextmanager

from aserve.core.options import Options
from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.llm.params import Params
from tests.llm.scripted import ScriptedRanks, until
from tests.text.folders import write_folder


class Harness:
    def __init__(self, ranks, engine):
        self.ranks, self.engine = ranks, engine
        self.supervising = asyncio.create_task(engine.supervise())

    def submit(self, prompt="abc", **params):
        params = Params(**{"max_tokens": 60, "ignore_eos": True} | params)
        job = self.engine.preparer.completion(prompt, params)
        generation = Generation(job, self.engine.preparer.tokenizer, lambda: None)
        self.engine.submit(generation)
        return generation

    async def progress(self, tokens):
        goal = self.engine.status()["generated_tokens"] + tokens
        await until(
            lambda: self.engine.status()["generated_tokens"] >= goal or not self.engine.open
        )

    async def settle(self):
        await until(lambda: not self.engine.open and self.engine.state != "restarting")


@asynccontextmanager
async def scripted_engine(folder, monkeypatch, **options):
    ranks = ScriptedRanks().install(monkeypatch.setattr)
    engine = Engine(str(write_folder(folder, num_local_experts=8)), Options(**options))
    await engine.start()
    harness = Harness(ranks, engine)
    try:
        yield harness
    finally:
        harness.supervising.cancel()
        await asyncio.gather(harness.supervising, return_exceptions=True)
        await engine.close()

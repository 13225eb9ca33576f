"""A program that forks while it holds an `LLM`."""

import json
import sys

import psutil
import pytest

from tests.text.folders import write_folder
from tests.workers.launching import running, survivors

PROGRAM = """
import asyncio, json, multiprocessing, os, sys, time
from aserve import LLM, EngineError
from tests.workers.harness import ToyWorkers

def child():
    said = []
    for use in (
        lambda: llm.generate("a"), lambda: llm.batch(["a"]), llm.reset_prefix_cache,
        stream.result, batch.result, lambda: asyncio.run(asyncio.wait_for(batch, None)), llm.close,
    ):
        try:
            use()
        except EngineError as error:
            said.append(str(error))
    queue.put(said)
    time.sleep(100)

size, endless = int(sys.argv[2]), dict(max_tokens=100_000, ignore_eos=True)
workers = ToyWorkers(size)
os.chdir(sys.argv[1])  # toy ranks read the model's name as JSON
llm = LLM("{}", workers=workers, pp=size, device="cpu")
before = llm.generate("a", max_tokens=4, temperature=0).result().text
stream, batch = llm.generate("a", **endless), llm.batch(["a"], **endless)
context = multiprocessing.get_context("fork")
queue = context.Queue()
context.Process(target=child, daemon=True).start()
said = queue.get(timeout=30)
stream.abort(), batch.abort()
assert llm.generate("a", max_tokens=4, temperature=0).result().text == before
print(json.dumps([said, [rank["pid"] for rank in llm.status()["ranks"]]]), flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize("size", [1, 2])
def test_a_forked_child_is_refused_and_keeps_no_rank_alive(tmp_path, size):
    write_folder(tmp_path / "{}")
    with running(sys.executable, "-c", PROGRAM, tmp_path, size) as program:
        said, pids = json.loads(program.stdout.readline())
        ranks = [psutil.Process(pid) for pid in pids]
        family = psutil.Process(program.pid).children()
        program.kill()
        try:
            assert not survivors(ranks, 15)
        finally:
            survivors(family, 0)
    assert len(said) == 6 and all("a fork does not copy" in each for each in said)

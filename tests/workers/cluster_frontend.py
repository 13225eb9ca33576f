"""`cluster_frontend OPTIONS` keeps toy ranks serving, and prints each launch and each failure."""

import asyncio
import json
import sys

from aserve.core.errors import EngineError
from aserve.workers.pool import Workers, launch_workers
from tests.workers.harness import ToyWorkers, serving, toy_load
from tests.workers.toy_rank import expected_reply

PROMPT = [index % 251 for index in range(5000)]


async def serve(load, workers):
    while True:
        async with serving(load, workers) as client:
            right = await client.generate(PROMPT, 5) == expected_reply(PROMPT, 5, load.options.pp)
            hosts = [rank.host for rank in client.deployment.ready.ranks]
            print(json.dumps({"right": right, "pids": client.pids, "hosts": hosts}), flush=True)
            try:
                await client.generate([1], 200_000)
            except EngineError as error:
                print(json.dumps(str(error)), flush=True)


Workers._program = ToyWorkers._program
load = toy_load(**json.loads(sys.argv[1]))
asyncio.run(serve(load, launch_workers(load.options)))

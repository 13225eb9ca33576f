"""A script without a main guard: `toy_frontend RANKS [linger]` prints what its ranks did."""

import asyncio
import json
import sys

from tests.workers.harness import ToyWorkers, serving, toy_load
from tests.workers.toy_rank import expected_reply

STAGES = int(sys.argv[1])
PROMPT = [index % 251 for index in range(20_000)]


async def serve(workers):
    async with serving(toy_load(pp=STAGES, stall_timeout=5), workers) as client:
        right = await client.generate(PROMPT, 5) == expected_reply(PROMPT, 5, STAGES)
        hosts = [rank.host for rank in client.deployment.ready.ranks]
        print(json.dumps({"right": right, "pids": client.pids, "hosts": hosts}), flush=True)
        if "linger" in sys.argv:
            await client.generate([1], 200_000)


try:
    asyncio.run(serve(ToyWorkers(STAGES)))
except KeyboardInterrupt:
    print("interrupted", flush=True)

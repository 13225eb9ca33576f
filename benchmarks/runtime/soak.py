"""Four ranks whose device threads pause at random, some of the time holding the GIL.

python -m benchmarks.runtime.soak [RUNS]
"""

import os
import sys

import uvloop

from tests.workers.harness import ToyWorkers, serving, toy_load
from tests.workers.test_deployment import run_random_load
from tests.workers.toy_rank import expected_reply


async def main(runs):
    os.environ["MPIR_CVAR_CH4_CMA_ENABLE"] = "0"  # large messages need both ranks' calls
    with ToyWorkers(4) as workers:
        for seed in range(runs):
            script = {"seed": seed, "jitter": 0.01, "asynchronous": seed % 2, "alternatives": 8000}
            async with serving(toy_load(script, pp=4, stall_timeout=20), workers) as client:
                prompt = [(seed + index) % 251 for index in range(40_000)]
                long = client.submit(prompt, 3)
                await run_random_load(client, seed, 4)
                assert client.tokens[long] == expected_reply(prompt, 3, 4)
            print(
                f"\r{seed + 1} of {runs} runs gave every token, with no stall", end="", flush=True
            )
    print()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 100))

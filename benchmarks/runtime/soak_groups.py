"""Data-parallel groups that share experts, under uneven load, aborts and random pauses.

python -m benchmarks.runtime.soak_groups [RUNS]
"""

import os
import sys

import uvloop

from tests.loop.test_groups import run_uneven_load
from tests.workers.harness import ToyWorkers


async def main(runs):
    os.environ["MPIR_CVAR_CH4_CMA_ENABLE"] = "0"  # large messages need both ranks' calls
    with ToyWorkers(4) as workers:
        for seed in range(runs):
            await run_uneven_load(workers, seed, jitter=0.01)
            print(f"\r{seed + 1} of {runs} runs gave every token and unloaded", end="", flush=True)
    print()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 100))

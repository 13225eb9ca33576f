"""Time an update, a sleep and a wake-up on a GPU: python -m benchmarks.training_loop FOLDER"""

import subprocess
import sys
import time
from contextlib import contextmanager

from aserve import LLM


def gigabytes_in_use():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.check_output(query)) * 2**20 / 1e9


@contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    print(
        f"{name}: {seconds:.2f} s, then {gigabytes_in_use():.2f} GB of the GPU in use", flush=True
    )


def reply(llm):
    completion = llm.generate(range(100, 400), max_tokens=32, seed=0, logprobs=True).result()
    return completion.token_ids, completion.logprobs


if __name__ == "__main__":
    with LLM(folder := sys.argv[1]) as llm:
        first = reply(llm)
        for _ in range(2):  # the first sleep also pins host memory and captures the graphs
            with timed("update"):
                llm.update_weights(folder)
            assert reply(llm) == first
            with timed("sleep"):
                llm.sleep()
            with timed("wake up"):
                llm.wake_up()
            assert reply(llm) == first
        assert llm.status()["restarts"] == 0

"""Load a model into one pool again and again: how long each load takes, and what it leaves.

python -m benchmarks.runtime.reuse MODEL [--pp 2] [--loads 20] [--compile]
"""

import argparse
import time

import psutil

from aserve import LLM, Workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pp", type=int, default=2)
    parser.add_argument("--loads", type=int, default=20)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    options = dict(pp=arguments.pp, compile=arguments.compile)
    with Workers(arguments.pp) as pool:
        for number in range(1, arguments.loads + 1):
            started = time.perf_counter()
            with LLM(arguments.model, workers=pool, **options) as llm:
                seconds = time.perf_counter() - started
                text = llm.generate("The capital of France is", max_tokens=4, temperature=0)
                text = text.result().text
                pids = [rank["pid"] for rank in llm.status()["ranks"]]
            memory = {
                pid: f"{psutil.Process(pid).memory_info().rss / 2**20:.1f} MiB" for pid in pids
            }
            print(f"load {number}: {seconds:.2f} s, {text!r}, then {memory}", flush=True)


if __name__ == "__main__":
    main()

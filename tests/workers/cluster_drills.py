"""Kill ranks on several hosts under 16 streams. It needs root, for network namespaces.

    python -m tests.workers.cluster_drills ssh [--count 20] [any flag of aserve serve]
    python -m tests.workers.cluster_drills ray [--count 20]

With Ray there are three nodes for two ranks, and half way one that has a rank is removed.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.checkpoints import write_checkpoint
from tests.server.drills import conduct, is_alive, stream, wait_for_status
from tests.workers.network import ADDRESSES, on, ray_nodes, running_on, ssh_hosts

OURS = "aserve.loop", "aserve.workers.keeper", "hydra"


async def kills(http, frontend, count, hosts, remove):
    chance, seen, replies, pauses, placements = random.Random(0), set(), [], [], []
    bodies = [
        dict(prompt=f"Case {n}", seed=n, max_tokens=200, ignore_eos=True, temperature=n % 2)
        for n in range(16)
    ]
    expected = [text for text, _ in await asyncio.gather(*(stream(http, **b) for b in bodies))]

    async def serves_on():
        now = await wait_for_status(http, lambda now: now["state"] == "ready")
        goal = now["generated_tokens"] + chance.randrange(64, 800)
        now = await wait_for_status(http, lambda now: now["generated_tokens"] > goal)
        placements.append("".join(rank["host"][-1] for rank in now["ranks"]))
        return now

    async def strike():
        for number in range(count + remove):
            ranks, restarts = (now := await serves_on())["ranks"], now["restarts"]
            seen.update(running_on(hosts, *OURS))
            if remove and number == count // 2:
                node = next(rank["host"] for rank in ranks if rank["host"] != hosts[0])
                for process in running_on([node], "raylet/raylet"):
                    process.kill()
            else:
                psutil.Process(ranks[number % len(ranks)]["pid"]).kill()
            await wait_for_status(http, lambda now, n=restarts: now["restarts"] > n)
        return await serves_on()

    async def read(index):
        while not striking.done():
            text, pause = await stream(http, **bodies[index])
            replies.append(text == expected[index])
            pauses.append(pause)

    striking = asyncio.create_task(strike())
    now, *_ = await asyncio.gather(striking, *map(read, range(16)))
    return dict(
        restarts=now["restarts"],
        replies=len(replies),
        changed=replies.count(False),
        strays=sum(map(is_alive, seen)),
        longest_pause_s=round(max(pauses), 1),
        placements=" ".join(placements),
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("way", choices=["ssh", "ray"])
    parser.add_argument("--count", type=int, default=20)
    arguments, flags = parser.parse_known_args()
    ray = arguments.way == "ray"
    if not (hosts := os.environ.get("DRILL_HOSTS", "").split()):
        with ray_nodes(3) if ray else ssh_hosts() as (hosts, environment):
            environment |= {"DRILL_HOSTS": " ".join(hosts), "OMP_NUM_THREADS": "1"}
            command = [*on(hosts[0]), *sys.orig_argv]
            sys.exit(subprocess.call(command, env=os.environ | environment))
    placed = "--distributed-executor-backend=ray" if ray else f"--hosts={','.join(ADDRESSES[:2])}"
    flags = ["--device=cpu", placed, *(flags or ["--pp=2"])]
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint(Path(scratch), "llama")
        settings = dict(count=arguments.count, hosts=hosts, remove=ray)
        results = asyncio.run(conduct(kills, model, flags, **settings))
    print(json.dumps(results | {"left_at_exit": len(running_on(hosts, *OURS))}, indent=1))


if __name__ == "__main__":
    main()

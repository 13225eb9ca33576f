"""What a step that verifies drafts costs on a GPU, beside a plain decode of the same request.

python -m benchmarks.verify_step FOLDER [CONTEXT [DRAFTS]...]
"""

import random
import statistics
import sys
import time
from pathlib import Path

from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import StepPlan
from tests.engine import Engine

ROUNDS, STEPS = 5, 40


def prefill(engine, context):
    """Returns the request's row. Its prompt is a little longer, so that drafts have pages too."""
    prompt = random.choices(range(100, 30000), k=context + 64)
    engine.scheduler.submit(Submit(0, prompt, len(prompt), Sampling(max_tokens=2)))
    while True:
        plan = engine.scheduler.plan()
        if engine.scheduler.retire(engine.runner.executor.launch(plan).wait()).ids:
            return plan.rows[0]


def step_milliseconds(engine, row, context, drafts):
    """Whole steps, with sampling and the next proposal, queued one ahead as the scheduler does."""
    piece = dict(rows=[row], starts=[context], counts=[1 + drafts], drafts=drafts, sampled=[0])
    plan = StepPlan(number=0, length_writes=[(row, context)], **piece)
    launch, times = engine.runner.executor.launch, []
    for _ in range(ROUNDS):
        started, ahead = time.perf_counter(), launch(plan)
        for _ in range(STEPS - 1):
            behind, ahead = ahead, launch(plan)
            behind.wait()
        ahead.wait()
        times.append(1e3 * (time.perf_counter() - started) / STEPS)
    return statistics.median(times)


if __name__ == "__main__":
    context, *counts = [int(word) for word in sys.argv[2:]] or [16000]
    with Engine(Path(sys.argv[1]), device="cuda", dtype="auto", speculative="ngram") as engine:
        row = prefill(engine, context)
        plain = step_milliseconds(engine, row, context, 0)
        print(f"a plain step at a context of {context}: {plain:.3f} ms")
        for drafts in counts or [1, 4, 7, 15]:
            took = step_milliseconds(engine, row, context, drafts)
            print(f"{drafts:2} drafts: {took:.3f} ms, {took / plain:.3f} times that")

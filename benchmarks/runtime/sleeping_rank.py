"""A rank whose device only sleeps, for `Load.model` milliseconds a step. Transfers are real."""

import time

from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.steps import StepResult
from aserve.loop.main import main

HIDDEN = 576  # as in SmolLM2-135M


class SleepingRunner:
    asynchronous = False

    def __init__(self, load, placement, link):
        import torch

        self.seconds = float(load.model) / 1000
        self.placement, self.link = placement, link
        self.hidden = torch.zeros(2048, HIDDEN, dtype=torch.bfloat16)
        self.clock = self.hidden.view(torch.float32).numpy()[0]
        self.path, self.warnings, self.layers, self.executor = {}, [], range(1), self

    def measure(self):
        return CacheSizes(2**18, 256)

    def start(self, sizes):
        return Capacity(
            rows=256, step_tokens=2048, max_model_len=2**16, pages=sizes.pages, page_size=16
        )

    def launch(self, plan):
        hidden = self.hidden[: sum(plan.counts)]
        if not self.placement.embeds:
            self.link.receive(hidden)
        started = time.perf_counter()
        if self.seconds:
            time.sleep(self.seconds)
        # A sleep overshoots, so the time really slept goes on with the step and ends as a logprob.
        slept = (
            time.perf_counter() - started + (0 if self.placement.embeds else float(self.clock[0]))
        )
        count = len(plan.sampled)
        self.result = StepResult(number=plan.number, tokens=[0] * count, logprobs=[slept] * count)
        if not self.placement.samples:
            self.clock[0] = slept
            self.link.send(hidden)
        return self

    def wait(self):
        return self.result

    def close(self):
        pass


def sleeping_stage():
    from aserve.pp.stage import Stage

    class SleepingStage(Stage):
        def _build_runner(self, progress):
            return SleepingRunner(self._load, self.placement, self._link)

    return SleepingStage


if __name__ == "__main__":
    main(sleeping_stage)

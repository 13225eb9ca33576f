"""A rank whose model is a hash, so that the runtime can be tested apart from any real one.

Each stage keeps a paged cache and passes real activations on. A token depends on every earlier
token as every stage read it back, so a wrong page, order or transfer changes the reply.
`Load.model` holds a JSON object of faults: `{"rank": 1, "step": 5, "fault": "block"}`.
"""

import asyncio
import ctypes
import json
import os
import random
import time

from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.errors import StartupError
from aserve.core.steps import StepResult
from aserve.loop import coroutines
from aserve.loop.main import main

MODULUS = 65521
VOCABULARY = 251
PAGE = 4


def mix(state, value):
    return (state * 31 + value + 1) % MODULUS


def expected_reply(prompt, count, stages):
    states, tokens = [0] * stages, list(prompt)
    for position in range(len(prompt) + count - 1):
        value = tokens[position]
        for stage in range(stages):
            value = states[stage] = mix(states[stage], value)
        if position >= len(prompt) - 1:
            tokens.append(value % VOCABULARY)
    return tokens[len(prompt) :]


def hold_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


class Done:
    def __init__(self, result, before=lambda: None):
        self.result, self.number, self.before = result, result.number, before

    def wait(self):
        self.before()
        return self.result


class ToyRunner:
    has_stepped = False

    def __init__(self, load, placement, link, spanning):
        self.spanning = spanning
        self.script = json.loads(load.model)
        self.options, self.placement, self.link = load.options, placement, link
        self.asynchronous = self.script.get("asynchronous", False)
        self.random = random.Random(f"{self.script.get('seed')} {placement.rank}")
        self.path, self.warnings, self.layers = {"device": "toy"}, [], range(1)
        self.executor = self
        self.tokens, self.pages, self.cache = {}, {}, {}
        self.suffer("load")

    def measure(self):
        pages = (self.options.kv_cache_tokens or 2**18) // PAGE + self.placement.rank
        return CacheSizes(pages, self.options.max_num_seqs)

    def start(self, sizes):
        self.suffer("start")
        return Capacity(
            rows=self.options.max_num_seqs,
            step_tokens=self.options.max_num_batched_tokens or 2**17,
            max_model_len=sizes.pages * PAGE,
            pages=sizes.pages,
            page_size=PAGE,
        )

    def close(self):
        self.spanning = None
        self.note("close")
        self.suffer("close")

    def note(self, event):
        if diary := self.script.get("diary"):
            with open(diary, "a") as file:
                print(event, file=file)

    def launch(self, plan):
        import torch

        ToyRunner.has_stepped = True
        if not plan.rows:  # an idle data-parallel group
            self.suffer(plan.number)
            self.meet_other_groups(plan)
            return Done(StepResult(number=plan.number))
        for admission in plan.admissions:
            self.tokens[admission.row] = dict(enumerate(admission.tokens))
        self.pages.update(((row, index), page) for row, _, index, page in plan.page_writes)
        for row, position, token in plan.token_writes:
            self.tokens[row][position] = token
        pieces = list(zip(plan.rows, plan.starts, plan.counts, strict=True))
        places = [(row, start + i) for row, start, count in pieces for i in range(count)]
        if self.placement.embeds:
            values = [self.tokens[row][position] for row, position in places]
        else:
            hidden = torch.empty(len(places), 1)
            self.link.receive(hidden)
            values = hidden.flatten().int().tolist()
        # By position, since a piece may read a prefix that a later piece of the same step writes.
        written = sorted(zip(places, values, strict=True), key=lambda each: each[0][1])
        for (row, position), value in written:
            before = self.cache[self.slot(row, position - 1)] if position else 0
            self.cache[self.slot(row, position)] = mix(before, value)
        if not self.asynchronous:
            self.suffer(plan.number)
        if self.spanning is not None:
            self.meet_other_groups(plan)
        result = StepResult(number=plan.number)
        if self.placement.samples:
            for row, start, count in (pieces[index] for index in plan.sampled):
                token = self.cache[self.slot(row, start + count - 1)] % VOCABULARY
                self.tokens[row][start + count] = token
                result.tokens.append(token)
                result.logprobs.append(0.0)
            if result.tokens and (padding := self.script.get("alternatives")):
                result.alternatives[0] = [(0, 0.0)] * padding
        else:
            states = [[self.cache[self.slot(*place)]] for place in places]
            self.link.send(torch.tensor(states, dtype=torch.float32))
        self.note(f"step {plan.number}")
        if self.asynchronous:
            return Done(result, lambda: self.suffer(plan.number))
        return Done(result)

    def meet_other_groups(self, plan):
        """Like a dispatch, it blocks until all groups come. All must have agreed on this step."""
        import torch

        totals = torch.tensor([plan.number, sum(plan.counts)])
        self.spanning.allreduce([totals]).wait()
        tokens = sum(size.tokens for size in plan.group_sizes) * self.options.tp
        assert totals.tolist() == [plan.number * self.spanning.size(), tokens]

    def slot(self, row, position):
        return self.pages[row, position // PAGE], position % PAGE

    def suffer(self, moment):
        script = self.script
        if "jitter" in script and self.random.random() < 0.5:
            self.random.choice([time.sleep, hold_gil])(self.random.random() * script["jitter"])
        if (script.get("rank"), script.get("step")) != (self.placement.rank, moment):
            return
        match script["fault"]:
            case "refuse":
                raise StartupError("There is too little memory.")
            case "raise":
                raise ZeroDivisionError("a bug")
            case "panic":
                raise BaseException("a native library's panic")
            case "exit":
                os._exit(7)
            case "block":
                time.sleep(3600)
            case "hold":
                hold_gil(3600)
            case "spin":
                spin(script.get("seconds", 3600))


def toy_stage():
    from aserve.pp.stage import Stage

    class ToyStage(Stage):
        def _build_runner(self, progress):
            progress("weights", 1, 1)
            spanning = self._groups.spanning if self.placement.mesh.dp > 1 else None
            return ToyRunner(self._load, self.placement, self._link, spanning)

    return ToyStage


def break_coroutine(name):
    """Make one of the rank's four coroutines raise, once a toy step has run."""
    working = getattr(coroutines, name)

    async def broken(*arguments):
        async with asyncio.TaskGroup() as group:
            group.create_task(working(*arguments))
            while not ToyRunner.has_stepped:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            raise ZeroDivisionError(f"a bug in {name}")

    setattr(coroutines, name, broken)


if __name__ == "__main__":
    name, _, rank = os.environ.get("TOY_BROKEN", "").partition(" ")
    if name and rank == os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")):
        break_coroutine(name)
    main(toy_stage)
